//! What Argo evaluates without complaint, and the author most likely did not mean.

use super::ast::{Node, Operator};
use super::operators::Binary;
use super::value::Value;

/// The functions that take the present for anything but a time, and where their time stands.
const TIME_OR_PRESENT: [(&str, usize); 5] =
    [("date", 1), ("dateInZone", 1), ("htmlDate", 0), ("htmlDateInZone", 0), ("ago", 0)];

/// The roots whose variables are all text.
const TEXTS: [&str; 7] = ["inputs", "workflow", "steps", "tasks", "item", "retries", "lastRetry"];

pub(super) fn find(root: &Node) -> Vec<String> {
    let mut found = Vec::new();
    let mut pending = vec![root];
    while let Some(node) = pending.pop() {
        found.extend(quirk(node));
        pending.extend(node.children());
    }
    found
}

fn quirk(node: &Node) -> Option<String> {
    match node {
        Node::Call(function, arguments) if function.is_sprig => {
            let name = function.name;
            let time = TIME_OR_PRESENT.iter().find(|(known, _)| *known == name);
            if time.is_some_and(|(_, index)| is_text(&arguments[*index])) {
                Some(format!(
                    "sprig.{name} takes the present in place of text: make a time of it with date(), as in \
                     date(workflow.creationTimestamp.RFC3339)"
                ))
            } else if name == "duration" && matches!(arguments[0], Node::Literal(Value::Int(_))) {
                Some("sprig.duration gives 0s for a number: put it in quotes".to_owned())
            } else {
                None
            }
        }
        Node::Fold(first, rest) => {
            let (Operator::Binary(Binary::Equal | Binary::NotEqual), second) = rest.first()? else {
                return None;
            };
            let is_other =
                |node: &Node| matches!(node, Node::Literal(Value::Bool(_) | Value::Int(_) | Value::Float(_)));
            let is_mixed = (is_text(first) && is_other(second)) || (is_other(first) && is_text(second));
            is_mixed.then(|| "text never equals a number or a boolean: put the value in quotes".to_owned())
        }
        _ => None,
    }
}

fn is_text(node: &Node) -> bool {
    match node {
        Node::Literal(value) => value.as_text().is_some(),
        Node::Variable(root, links) => {
            TEXTS.contains(&root.as_str())
                && links.iter().all(|link| link.static_key().is_some_and(|key| key != "artifacts"))
        }
        _ => false,
    }
}
