//! The variables that a piece of a manifest may read. Where that is in doubt, it reads more.

use std::collections::BTreeSet;
use std::ops::Bound;

use serde_json::Value;

use crate::expr::Expr;
use crate::tags;

/// The fields that hold an expression with no braces around it.
const BARE_EXPRESSIONS: [&str; 2] = ["expression", "fromExpression"];
/// The fields that hold the name of a variable, whose braces are optional.
const BARE_NAMES: [&str; 2] = ["from", "parameter"];

/// Flat names. Each stands for all that lies under it too.
#[derive(Default)]
pub(super) struct Mentions(BTreeSet<String>);

impl Mentions {
    pub fn of(value: &Value) -> Self {
        let mut mentions = Self::default();
        mentions.add(value);
        mentions
    }

    fn add(&mut self, value: &Value) {
        match value {
            Value::String(text) => self.add_text(text),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(members) => members.iter().for_each(|(key, member)| self.add_member(key, member)),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    pub fn add_member(&mut self, key: &str, member: &Value) {
        self.add_text(key);
        self.add(member);
        if let Some(source) = member.as_str().filter(|_| BARE_EXPRESSIONS.contains(&key)) {
            self.add_expression(source);
        }
        if let Some(name) =
            member.as_str().filter(|name| BARE_NAMES.contains(&key) && !name.starts_with("{{"))
        {
            self.add_text(&format!("{{{{{name}}}}}"));
        }
    }

    fn add_text(&mut self, text: &str) {
        if !text.contains("{{") {
            return;
        }
        match tags::references(text) {
            Ok(references) => self.0.extend(references.into_iter().map(|reference| reference.name)),
            Err(_) => self.add_namespaces(text),
        }
        // Of `{{steps.{{item}}.status}}`, the part before the inner tag.
        let pieces: Vec<_> = text.split("{{").skip(1).collect();
        for piece in pieces.iter().rev().skip(1).filter(|piece| !piece.contains("}}")) {
            match piece.trim_start().rsplit_once('.') {
                _ if piece.starts_with('=') => self.add_namespaces(text),
                Some((known, _)) => self.0.extend([known.to_owned()]),
                None => {}
            }
        }
    }

    fn add_expression(&mut self, source: &str) {
        match Expr::parse(source) {
            Ok(expression) if !source.contains("{{") => self.0.extend(expression.variables()),
            // Tags are substituted before it is parsed, and may be part of a variable's name.
            _ => self.add_namespaces(source),
        }
    }

    fn add_namespaces(&mut self, text: &str) {
        let names = ["steps", "tasks", "inputs", "item", "workflow.outputs", "workflow.failures"];
        self.0.extend(names.into_iter().filter(|name| text.contains(name)).map(str::to_owned));
    }

    /// Whether `name`, something under it, or a namespace around it is mentioned.
    pub fn touches(&self, name: &str) -> bool {
        let mut around = name.match_indices('.').map(|(end, _)| &name[..end]).chain([name]);
        let under = format!("{name}.");
        let next = self.0.range::<str, _>((Bound::Included(under.as_str()), Bound::Unbounded)).next();
        around.any(|name| self.0.contains(name)) || next.is_some_and(|next| next.starts_with(&under))
    }

    pub fn into_names(self) -> Vec<String> {
        self.0.into_iter().collect()
    }
}
