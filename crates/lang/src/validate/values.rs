//! Checks of single fields: names, numbers, durations, choices and expressions.
//!
//! Text with tags in it passes, as only the run knows what it will be.

use std::collections::HashSet;
use std::time::Duration;

use super::checker::Checker;
use crate::diagnostic::quoted;
use crate::duration::DurationError;
use crate::field::{At, scalar};

const MAX_NAME: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    /// Of a template or a container.
    Node,
    /// Of a step or a task: the same, but it may hold tags.
    Step,
    /// Of a parameter or an artifact. It may hold tags too.
    Value,
}

impl Naming {
    pub fn objection(self, name: &str) -> Option<String> {
        let plain = if self == Self::Node { name.to_owned() } else { without_tags(name) };
        let only = |extra: &str| plain.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c));
        let rule = match self {
            Self::Value if only("-_") => return None,
            Self::Value => "use only letters, digits, - and _".to_owned(),
            _ if plain.len() > MAX_NAME => format!("use at most {MAX_NAME} characters"),
            _ if only("-") && !plain.starts_with('-') => return None,
            _ => "use only letters, digits and -, and start with a letter or a digit".to_owned(),
        };
        Some(format!("{} is not a valid name: {rule}", quoted(name)))
    }
}

/// `text` with a plain word for each tag.
pub(super) fn without_tags(text: &str) -> String {
    let mut plain = String::new();
    let mut rest = text;
    while let Some((before, tag)) = rest.split_once("{{")
        && let Some((_, after)) = tag.split_once("}}")
    {
        plain.extend([before, "x"]);
        rest = after;
    }
    plain + rest
}

/// A field's text, if it is set and has no tags.
pub(super) fn literal(at: &At<'_>) -> Option<String> {
    scalar(at.value).filter(|text| !text.contains("{{"))
}

/// Each item needs a valid name of its own.
pub(super) fn check_names<'w>(
    checker: &mut Checker<'w>,
    items: impl Iterator<Item = At<'w>>,
    naming: Naming,
) {
    let mut seen = HashSet::new();
    for item in items.filter(|item| item.value.is_object()) {
        let name = checker.graph().fill(item.text("name"));
        let objection = match naming.objection(&name) {
            _ if name.is_empty() => Some("is required".to_owned()),
            None if seen.contains(&name) => Some(format!("{} is not unique", quoted(&name))),
            objection => objection,
        };
        objection.into_iter().for_each(|objection| checker.error(&item.field.key("name"), objection));
        seen.insert(name);
    }
}

/// Argo checks that these are there.
pub(super) fn require(checker: &mut Checker<'_>, at: &At<'_>, keys: &[&'static str]) {
    for key in keys.iter().filter(|key| at.value.is_object() && !at.has(key)) {
        checker.error(&at.field.key(*key), "is required");
    }
}

/// Argo finds these missing only when it needs them.
pub(super) fn require_if_reachable(checker: &mut Checker<'_>, at: &At<'_>, keys: &[&'static str]) {
    for key in keys.iter().filter(|key| at.value.is_object() && !at.has(key)) {
        checker.error_if_reachable(&at.field.key(*key), "is required");
    }
}

pub(super) fn at_most_one(checker: &mut Checker<'_>, at: &At<'_>, keys: &[&'static str]) {
    let mut set = keys.iter().filter(|key| at.has(key));
    if let (Some(first), Some(second)) = (set.next(), set.next()) {
        checker.error(&at.field.key(*second), format!("cannot be used together with {first}"));
    }
}

pub(super) fn one_of(checker: &mut Checker<'_>, at: &At<'_>, choices: &[&str]) {
    if let Some(text) = literal(at).filter(|text| !choices.contains(&text.as_str())) {
        let hint = checker.suggest(&text, choices);
        checker.error(&at.field, format!("{} is not one of {}{hint}", quoted(&text), choices.join(", ")));
    }
}

pub(super) fn check_integer(checker: &mut Checker<'_>, at: &At<'_>, least: i64) {
    match literal(at).map(|text| (text.parse::<i64>(), text)) {
        Some((Err(_), text)) => {
            checker.error_if_reachable(&at.field, format!("expected a whole number, found {}", quoted(&text)))
        }
        Some((Ok(number), _)) if number < least => {
            checker.error_if_reachable(&at.field, format!("must be {least} or more"))
        }
        _ => {}
    }
}

pub(super) fn check_duration(
    checker: &mut Checker<'_>,
    at: &At<'_>,
    parse: fn(&str) -> Result<Duration, DurationError>,
) {
    if let Some(Err(cause)) = literal(at).map(|text| parse(&text)) {
        checker.error_if_reachable(&at.field, cause.to_string());
    }
}

pub(super) fn check_condition(checker: &mut Checker<'_>, at: &At<'_>) {
    if let Some(Err(cause)) = literal(at).map(|text| crate::when::evaluate(&text)) {
        checker.error_if_reachable(&at.field, cause.to_string());
    }
}
