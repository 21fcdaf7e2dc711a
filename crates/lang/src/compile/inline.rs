//! Lets an inline template read its step's variables, as it can in Argo, where it is part of the
//! step's text. Each such variable becomes an input and an argument, so the engine needs no special case.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::mentions::Mentions;
use crate::calls::LOOPS;
use crate::field::{list, scalar};
use crate::plan::CAPTURED;

/// Rewrites the inline templates of `template`, and theirs in turn.
pub(super) fn capture(template: &mut Value) {
    if !sites(template).any(|site| site.get("inline").is_some()) {
        return;
    }
    let inputs = input_names(template);
    let siblings = sibling_names(template);
    for site in sites(template).filter(|site| site.get("inline").is_some()) {
        let looped = LOOPS.iter().any(|key| site.get(key).is_some());
        let mut inline = site["inline"].take();
        let own_siblings = sibling_names(&mut inline);
        let is_outer = |name: &str| match name.match_indices('.').nth(1) {
            _ if name == "item" || name.starts_with("item.") => looped,
            Some((end, _)) => siblings.contains(&name[..end]) && !own_siblings.contains(&name[..end]),
            None => false,
        };
        // The owner's inputs keep their names, so that expressions find them too.
        let mentions = Mentions::of(&inline);
        let own_inputs = input_names(&inline);
        let inherited = inputs.difference(&own_inputs).cloned().collect::<Vec<_>>();
        let inherited = inherited.into_iter().map(|name| (format!("inputs.parameters.{name}"), name));
        let mut captured: BTreeMap<String, String> =
            inherited.filter(|(variable, _)| mentions.touches(variable)).collect();
        rename_tags(&mut inline, &mut |name| {
            if !is_outer(name) {
                return None;
            }
            // An inline template inside another inherits inputs that have such names already.
            let is_free =
                |input: &String| !own_inputs.contains(input) && captured.values().all(|taken| taken != input);
            let input = (captured.len()..).map(|index| format!("outer-{index}")).find(is_free)?;
            Some(captured.entry(name.to_owned()).or_insert(input).clone())
        });
        for (variable, name) in captured {
            push(&mut inline["inputs"]["parameters"], json!({"name": name, "description": CAPTURED}));
            let arguments = &mut site["arguments"]["parameters"];
            if !list(arguments).iter().any(|argument| argument["name"] == name) {
                push(arguments, json!({"name": name, "value": format!("{{{{{variable}}}}}")}));
            }
        }
        capture(&mut inline);
        site["inline"] = inline;
    }
}

fn sites(template: &mut Value) -> impl Iterator<Item = &mut Value> {
    let members = template.as_object_mut().into_iter().flatten();
    let lists = members.flat_map(|(key, body)| match (key.as_str(), body) {
        ("steps", Value::Array(groups)) => groups.iter_mut().collect(),
        ("dag", dag) => Vec::from_iter(dag.get_mut("tasks")),
        _ => Vec::new(),
    });
    lists.filter_map(Value::as_array_mut).flatten()
}

fn input_names(template: &Value) -> BTreeSet<String> {
    list(&template["inputs"]["parameters"]).iter().filter_map(|input| scalar(&input["name"])).collect()
}

/// `steps.<name>` or `tasks.<name>`.
fn sibling_names(template: &mut Value) -> BTreeSet<String> {
    let prefix = if template.get("dag").is_some() { "tasks" } else { "steps" };
    sites(template).filter_map(|site| Some(format!("{prefix}.{}", site["name"].as_str()?))).collect()
}

fn push(items: &mut Value, item: Value) {
    match items {
        Value::Array(items) => items.push(item),
        _ => *items = json!([item]),
    }
}

/// Points each simple tag for which `input_for` has an answer at that input.
fn rename_tags(value: &mut Value, input_for: &mut impl FnMut(&str) -> Option<String>) {
    match value {
        Value::String(text) if text.contains("{{") => {
            let rename = |piece: &str| {
                let tag = piece.strip_suffix("}}").and_then(|open| open.rsplit_once("{{"));
                let renamed = tag.and_then(|(before, name)| Some((before, input_for(name.trim())?)));
                renamed.map_or_else(
                    || piece.to_owned(),
                    |(before, input)| format!("{before}{{{{inputs.parameters.{input}}}}}"),
                )
            };
            *text = text.split_inclusive("}}").map(rename).collect();
        }
        Value::Array(items) => items.iter_mut().for_each(|item| rename_tags(item, input_for)),
        Value::Object(members) => members.values_mut().for_each(|member| rename_tags(member, input_for)),
        _ => {}
    }
}
