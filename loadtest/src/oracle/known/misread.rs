//! Finds the expressions that Argo evaluates too early, or without a variable, and goes on from.
//!
//! The value that it gets may be hashed, compared or looped over, so the run shows no sign of the cause.

use regex::Regex;
use serde_json::Value;

use super::list;
use super::reasons::*;
use crate::oracle::case::Case;
use crate::oracle::facts::text;

/// What is between each `{{` and its `}}`.
pub fn tags(text: &str) -> impl Iterator<Item = &str> {
    text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0))
}

/// Whether `filled` is `written` with a value for each of the tags that `may_fill` picks, and for at least one.
pub fn fills(written: &str, filled: &str, may_fill: &dyn Fn(&str) -> bool) -> bool {
    let picked: Vec<_> =
        tags(written).filter(|tag| may_fill(tag)).map(|tag| format!("{{{{{tag}}}}}")).collect();
    let pattern =
        picked.iter().fold(regex::escape(written), |pattern, tag| pattern.replace(&regex::escape(tag), ".*"));
    !picked.is_empty() && Regex::new(&format!("(?s)^{pattern}$")).is_ok_and(|it| it.is_match(filled))
}

/// Whether `tag` stands in an input or a path of this template, and itself reads an input or a path.
pub fn is_chained(template: &Value, tag: &str) -> bool {
    let holders = fields(template, "inputs").into_iter().chain(fields(template, "path"));
    tag.contains("inputs.") && holders.flat_map(all_tags).any(|it| it == tag)
}

/// An expression's `a['b-c']` as the variable `a.b-c`.
pub fn with_dots(tag: &str) -> String {
    tag.replace("['", ".").replace("']", "")
}

/// Why Argo misreads a part of this template of `case`, if it does.
pub fn reason(case: &Case, template: &Value) -> Option<Reason> {
    let outputs = list(&template["outputs"]["parameters"]).iter().map(|output| &output["valueFrom"]);
    if outputs
        .into_iter()
        .any(|from| text(&from["expression"]).contains("workflow") && !from["default"].is_null())
    {
        return Some(GLOBALS_IN_OUTPUT);
    }
    let in_caller = |tag: &str| tag.starts_with('=') && tag.contains("inputs");
    if fields(template, "inline").into_iter().flat_map(all_tags).any(in_caller) {
        return Some(INLINE);
    }
    let is_quoted = |when: &str| {
        ["'{{", "\"{{"].iter().any(|it| {
            when.split(it).skip(1).any(|rest| rest.split("}}").next().is_some_and(|tag| tag.contains("item")))
        })
    };
    if fields(template, "when").into_iter().map(text).any(is_quoted) {
        return Some(QUOTED_ITEM);
    }
    let tagged = variables_with_tags(case, template);
    let mixes = |tag: &str| tag.contains("etries") || tag.contains("lastRetry");
    if all_tags(template)
        .into_iter()
        .any(|tag| mixes(tag) && (tag.contains("node.name") || tag.contains("s.name")))
    {
        return Some(MIXED_PASSES);
    }
    let is_list = |tag: &str| tag.trim().trim_end_matches(".json").ends_with(".parameters");
    let expressions = all_tags(template).into_iter().filter(|tag| tag.starts_with('=') || is_list(tag));
    let bare = fields(template, "expression").into_iter().map(text);
    let reads = |source: &str| tagged.iter().any(|(holder, name)| reads(source, holder, name));
    expressions.chain(bare).any(reads).then_some(TAG_AS_TEXT)
}

pub fn reads_output(template: &Value, name: &str) -> bool {
    let bare = fields(template, "expression").into_iter().map(text);
    all_tags(template).into_iter().chain(bare).any(|source| reads(source, "outputs.parameters", name))
}

/// Whether the step or task of the node `owner` has a hook whose arguments read what Argo does not give them.
pub fn has_hook_that_reads_its_step(template: &Value, owner: &str) -> bool {
    calls(template).any(|step| {
        let name = text(&step["name"]);
        let is_own = |tag: &str| {
            let mut fields = tag.split(name).skip(1).map(|rest| rest.trim_start_matches(['\'', '"', ']']));
            fields.any(|rest| {
                [".outputs.result", ".exitCode", ".id", ".ip"].iter().any(|it| rest.starts_with(it))
            })
        };
        let is_unknown = |tag: &str| is_own(tag) || (template["dag"].is_object() && tag.contains("item"));
        owner.contains(&format!(".{name}"))
            && fields(&step["hooks"], "arguments").into_iter().flat_map(all_tags).any(is_unknown)
    })
}

/// Whether `variable`, which is `steps.NAME.*` or `tasks.NAME.*`, is a tag in a hook of that step or task.
pub fn is_read_by_own_hook(template: &Value, variable: &str) -> bool {
    let mut named = calls(template).filter(|call| variable.split('.').nth(1) == call["name"].as_str());
    named.any(|call| all_tags(&call["hooks"]).iter().any(|tag| tag.trim() == variable))
}

/// Whether a hook of one of this template's loops reads `variable`.
pub fn is_read_by_hook_of_loop(template: &Value, variable: &str) -> bool {
    let is_loop =
        |call: &&Value| ["withItems", "withParam", "withSequence"].iter().any(|it| !call[it].is_null());
    let mut tags = calls(template).filter(is_loop).flat_map(|call| all_tags(&call["hooks"]));
    tags.any(|tag| with_dots(tag).contains(variable))
}

/// The steps or the tasks.
fn calls(template: &Value) -> impl Iterator<Item = &Value> {
    list(&template["steps"]).iter().flat_map(list).chain(list(&template["dag"]["tasks"]))
}

/// Those whose values still hold a tag when Argo evaluates the template's expressions.
fn variables_with_tags<'a>(case: &'a Case, template: &'a Value) -> Vec<(&'static str, &'a str)> {
    let has = |value: &Value, parts: &[&str]| {
        all_tags(value).iter().any(|tag| parts.iter().any(|it| tag.contains(it)))
    };
    let named = |holder, items: Vec<&'a Value>| items.into_iter().map(move |it| (holder, text(&it["name"])));
    let globals = list(&case.workflow["spec"]["arguments"]["parameters"]).iter().filter(|it| has(it, &[""]));
    let inputs = list(&template["inputs"]["parameters"]).iter().filter(|it| has(it, &["inputs"]));
    let objects = [&case.workflow].into_iter().chain(&case.definitions);
    let arguments = objects.flat_map(|it| fields(it, "arguments")).flat_map(|it| list(&it["parameters"]));
    let arguments = arguments.filter(|it| has(it, &["retries", "pod.name"]));
    let artifacts = ["inputs", "outputs"].into_iter().flat_map(|side| list(&template[side]["artifacts"]));
    let artifacts = artifacts.filter(|it| has(&it["path"], &["inputs", "retries"]));
    named("workflow.parameters", globals.collect())
        .chain(named("inputs.parameters", inputs.chain(arguments).collect()))
        .chain(named("artifacts", artifacts.collect()))
        .collect()
}

/// Whether an expression reads `holder.name`, or all of `holder`.
fn reads(source: &str, holder: &str, name: &str) -> bool {
    source.split(holder).skip(1).any(|rest| {
        let member = rest.trim_start_matches(['.', '[', '\'', '"']);
        let end = member.find(|it: char| !it.is_alphanumeric() && !"-_".contains(it)).unwrap_or(member.len());
        [name, "", "json"].contains(&&member[..end])
    })
}

fn all_tags(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => tags(text).collect(),
        Value::Array(items) => items.iter().flat_map(all_tags).collect(),
        Value::Object(fields) => fields.values().flat_map(all_tags).collect(),
        _ => Vec::new(),
    }
}

/// The values of the fields of this name, at any depth.
pub fn fields<'a>(value: &'a Value, name: &str) -> Vec<&'a Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(|item| fields(item, name)).collect(),
        Value::Object(inner) => {
            inner.get(name).into_iter().chain(inner.values().flat_map(|it| fields(it, name))).collect()
        }
        _ => Vec::new(),
    }
}
