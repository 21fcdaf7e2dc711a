//! What every rule is given: the workflow, and a place to report to that decides how grave a finding is.
//! It knows no rule.

use super::Purpose;
use super::globals::Globals;
use crate::calls::Graph;
use crate::diagnostic::{Diagnostic, suggestion};
use crate::field::Field;

/// Suggestions cost a search each, and nobody reads this far.
const MAX_SUGGESTIONS: usize = 50;

/// How surely the workflow runs a template.
pub(super) struct Reach {
    pub is_reachable: bool,
    /// False if it is only one of those that a name with tags may come to mean.
    pub is_named: bool,
}

pub(super) struct Checker<'w> {
    graph: &'w Graph<'w>,
    globals: Globals,
    purpose: Purpose,
    /// Of the template in hand.
    reach: Reach,
    /// See [`Self::leniently`].
    lenient: bool,
    out: &'w mut Vec<Diagnostic>,
}

impl<'w> Checker<'w> {
    pub fn new(graph: &'w Graph<'w>, purpose: Purpose, out: &'w mut Vec<Diagnostic>) -> Self {
        let (globals, reach) = (Globals::new(graph, purpose), Reach { is_reachable: true, is_named: true });
        Self { graph, globals, purpose, reach, lenient: false, out }
    }

    pub fn graph(&self) -> &'w Graph<'w> {
        self.graph
    }

    pub fn globals(&self) -> &Globals {
        &self.globals
    }

    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    pub fn enter_template(&mut self, reach: Reach) {
        self.reach = reach;
    }

    /// Checks a field that Argo may never read, even where the workflow reaches its template. What is
    /// wrong there is only a warning.
    pub fn leniently(&mut self, check: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.lenient, true);
        check(self);
        self.lenient = outer;
    }

    /// What was found while the manifest was read.
    pub fn add(&mut self, problems: &[Diagnostic]) {
        self.out.extend_from_slice(problems);
    }

    pub fn warning(&mut self, field: &Field, message: impl Into<String>) {
        self.out.push(Diagnostic::warning(field, message));
    }

    pub fn error(&mut self, field: &Field, message: impl Into<String>) {
        self.report(!self.lenient, field, message);
    }

    /// What Argo lets through, and fails on when it gets there.
    pub fn error_if_reachable(&mut self, field: &Field, message: impl Into<String>) {
        self.report(!self.lenient && self.reach.is_reachable, field, message);
    }

    /// What a template needs of its caller or its surroundings, and does not get. One that may never be
    /// chosen could be meant for other workflows.
    pub fn error_if_named(&mut self, field: &Field, message: impl Into<String>) {
        self.report(!self.lenient && self.reach.is_named, field, message);
    }

    /// What Argo can do and Tiphys cannot is refused wherever the workflow can reach it, in a field that is
    /// checked leniently too.
    pub fn unsupported(&mut self, field: &Field, message: impl Into<String>) {
        self.report(self.reach.is_reachable, field, message);
    }

    pub fn suggest<S: AsRef<str>>(&self, word: &str, candidates: impl IntoIterator<Item = S>) -> String {
        if self.out.len() < MAX_SUGGESTIONS { suggestion(word, candidates) } else { String::new() }
    }

    fn report(&mut self, is_error: bool, field: &Field, message: impl Into<String>) {
        if is_error { self.out.push(Diagnostic::error(field, message)) } else { self.warning(field, message) }
    }
}
