//! The rules that a workflow must meet before it starts. All that is wrong is reported, not just the first.
//!
//! What Argo refuses is an error. What Argo lets through only to fail when it gets there, such as a
//! malformed duration, is a *flaw*: an error where the workflow can reach it, and a warning elsewhere.

mod call;
mod cron;
mod expressions;
mod leaf;
mod order;
mod policy;
mod spec;
mod steps;
mod template;
mod values;
mod variables;

use tiphys_model::names::has_object_name_characters;

use self::variables::Globals;
use crate::calls::{Definition, Graph};
use crate::diagnostic::{Diagnostic, quoted, suggestion};
use crate::field::{At, Field};
use crate::world::World;

pub(crate) use cron::cron;
pub use steps::MAX_ITEMS;

/// Suggestions cost a search each, and nobody reads this far.
const MAX_SUGGESTIONS: usize = 50;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Run,
    /// A workflow, whose arguments may still be given when it is submitted.
    Lint,
    /// A cron's workflow, whose arguments must be complete.
    Schedule,
    /// A workflow template: its callers bring parameters, and may call any of its templates.
    LintTemplate,
}

pub(crate) fn world(world: &World<'_>, purpose: Purpose, out: &mut Vec<Diagnostic>) {
    out.extend(world.problems.iter().cloned());
    let graph = Graph::whole(world);
    let mut checker = Checker {
        graph: &graph,
        globals: Globals::new(&graph, purpose),
        purpose,
        reachable: true,
        lenient: false,
        is_named: true,
        out,
    };
    checker.spec();
    let reachable = Graph::reachable(world);
    let is_foreign = |template: &Definition<'_>| !std::ptr::eq(template.unit, &world.local);
    let named = graph.templates.iter().any(is_foreign).then(|| Graph::named(world));
    for template in graph.templates.iter().filter(|template| !template.inline) {
        checker.reachable = purpose == Purpose::LintTemplate || reachable.contains(template.at.value);
        checker.is_named = named.as_ref().is_none_or(|named| named.contains(template.at.value));
        checker.template(template, None);
    }
}

pub(crate) fn object_name(object: &At<'_>, limit: usize, out: &mut Vec<Diagnostic>) {
    let name = object.get("metadata").get("name");
    if let Some(length) = name.value.as_str().map(str::len).filter(|length| *length > limit) {
        out.push(Diagnostic::error(
            &name.field,
            format!("may have at most {limit} characters, and has {length}"),
        ));
    }
}

/// Kubernetes' rule for the characters of a name. For `lint` only: a run's object has been made already.
pub(crate) fn name_characters(object: &At<'_>, out: &mut Vec<Diagnostic>) {
    for key in ["name", "generateName"] {
        let at = object.get("metadata").get(key);
        let Some(name) = values::literal(&at) else { continue };
        // A prefix may end in a dash, since letters follow it.
        let suffix = if key == "generateName" && name.ends_with('-') { "x" } else { "" };
        if !has_object_name_characters(&format!("{name}{suffix}")) {
            let rule = "use only lower-case letters, digits, - and ., with a letter or a digit \
                        at each end and around each dot";
            out.push(Diagnostic::error(&at.field, format!("{} is not a valid name: {rule}", quoted(&name))));
        }
    }
}

struct Checker<'w> {
    graph: &'w Graph<'w>,
    globals: Globals,
    purpose: Purpose,
    /// Whether the workflow can run the template in hand.
    reachable: bool,
    /// False if the template in hand is only one of those that a name with tags may come to mean.
    is_named: bool,
    /// See [`Self::leniently`].
    lenient: bool,
    out: &'w mut Vec<Diagnostic>,
}

impl Checker<'_> {
    fn error(&mut self, field: &Field, message: impl Into<String>) {
        if self.lenient {
            self.warning(field, message)
        } else {
            self.out.push(Diagnostic::error(field, message))
        }
    }

    /// What a template needs of its caller or its surroundings, and does not get. One that may never be
    /// chosen could be meant for other workflows.
    fn lack(&mut self, field: &Field, message: impl Into<String>) {
        if self.is_named { self.error(field, message) } else { self.warning(field, message) }
    }

    /// Checks a field that Argo may never read, even where the workflow reaches its template. What is
    /// wrong there is only a warning.
    fn leniently(&mut self, check: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.lenient, true);
        check(self);
        self.lenient = outer;
    }

    fn warning(&mut self, field: &Field, message: impl Into<String>) {
        self.out.push(Diagnostic::warning(field, message));
    }

    fn flaw(&mut self, field: &Field, message: impl Into<String>) {
        if self.reachable { self.error(field, message) } else { self.warning(field, message) }
    }

    fn suggest<S: AsRef<str>>(&self, word: &str, candidates: impl IntoIterator<Item = S>) -> String {
        if self.out.len() < MAX_SUGGESTIONS { suggestion(word, candidates) } else { String::new() }
    }
}
