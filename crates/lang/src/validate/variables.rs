//! Which variables a tag may name, by where it is written.
//!
//! As in Argo, only simple tags under Argo's own prefixes are judged: scripts often carry other
//! templates, and an expression may test whether a variable exists.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Purpose;
use super::checker::Checker;
use super::expressions::check_expression_tag;
use super::scope::TagScope;
use super::values::literal;
use crate::diagnostic::quoted;
use crate::field::{At, Field};
use crate::tags::{self, TagError};

const JUDGED: [&str; 6] = ["item.", "steps.", "tasks.", "inputs.", "pod.", "workflow."];

/// A tag that names another step or task.
pub(super) struct Read {
    pub sibling: usize,
    pub name: String,
    pub field: Field,
    /// The text starts with this tag.
    pub leading: bool,
}

/// Checks every tag under `at`. Whether a sibling has run by then is for the caller to judge.
pub(super) fn check_variables(checker: &mut Checker<'_>, at: &At<'_>, scope: &TagScope<'_>) -> Vec<Read> {
    let mut reads = Vec::new();
    for (text, field) in checked_texts(checker, at, Some(scope)) {
        for name in tags::simple_names(text).collect::<BTreeSet<_>>() {
            let is_judged = JUDGED.iter().any(|prefix| name.starts_with(prefix));
            match scope.resolve(name, checker.globals()) {
                Some(Some(sibling)) => {
                    let leading = text.strip_prefix("{{").is_some_and(|rest| rest.starts_with(name));
                    reads.push(Read { sibling, name: name.to_owned(), field: field.clone(), leading });
                }
                None if scope.is_stray_item(name) => {
                    let name = name.escape_debug();
                    checker
                        .warning(&field, format!("{{{{{name}}}}} stays as written, as this is not a loop"));
                }
                None if is_judged => {
                    let why = explain(checker, name, scope);
                    let message = format!("failed to resolve {{{{{}}}}}{why}", name.escape_debug());
                    // The workflow defaults may bring these, and only a run knows them.
                    let is_metadata =
                        name.starts_with("workflow.labels.") || name.starts_with("workflow.annotations.");
                    if is_metadata && checker.purpose() != Purpose::Run {
                        checker.warning(&field, message);
                    } else {
                        checker.error_if_named(&field, message);
                    }
                }
                _ => {}
            }
        }
    }
    reads
}

/// A field that holds the name of a variable, for which Argo needs no braces.
pub(super) fn check_variable_name(checker: &mut Checker<'_>, at: &At<'_>, scope: &TagScope<'_>) {
    let Some(name) = literal(at) else { return };
    if !name.starts_with('=') && scope.resolve(name.trim(), checker.globals()).is_none() {
        let why = explain(checker, name.trim(), scope);
        checker.warning(
            &at.field,
            format!("{} is taken for a variable's name, and names none{why}", quoted(&name)),
        );
    }
}

/// Checks the expressions under `at`, where the variables are not known.
pub(super) fn check_tag_syntax(checker: &mut Checker<'_>, at: &At<'_>) {
    checked_texts(checker, at, None);
}

/// The texts under `at` that have tags. Checks their expressions.
fn checked_texts<'v>(
    checker: &mut Checker<'_>,
    at: &At<'v>,
    scope: Option<&TagScope<'_>>,
) -> Vec<(&'v str, Field)> {
    let mut texts = Vec::new();
    tagged_texts(at.value, &|| at.field.clone(), &mut texts);
    for (text, field) in &texts {
        tags::expressions(text).for_each(|source| check_expression_tag(checker, source, field, scope));
    }
    texts
}

fn explain(checker: &Checker<'_>, name: &str, scope: &TagScope<'_>) -> String {
    if name == "workflow.failures" {
        ": it exists only in an exit handler".to_owned()
    } else if name.starts_with("workflow.") {
        checker.suggest(name, checker.globals().names())
    } else {
        scope.explain(name, |word, candidates| checker.suggest(word, candidates))
    }
}

pub(super) fn bad_tag(error: TagError) -> String {
    match error {
        TagError::Expression { expression, cause } => {
            format!("invalid expression {}: {cause}", quoted(&expression))
        }
        other => other.to_string(),
    }
}

/// Paths are built only for the texts that have tags, since a loop may have 150,000 that do not.
fn tagged_texts<'v>(value: &'v Value, field: &dyn Fn() -> Field, out: &mut Vec<(&'v str, Field)>) {
    match value {
        Value::String(text) if text.contains("{{") => out.push((text, field())),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                tagged_texts(item, &|| field().index(index), out);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                out.extend(key.contains("{{").then(|| (key.as_str(), field().key(key.clone()))));
                tagged_texts(member, &|| field().key(key.clone()), out);
            }
        }
        _ => {}
    }
}
