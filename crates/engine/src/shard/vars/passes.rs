//! The order in which tags are substituted.
//!
//! Argo goes over a step's text up to three times: with the template's inputs, then with the earlier
//! steps, then with the item. So an input may hold a tag that names a step, while a step's output that
//! looks like a tag is left for the template that receives it.

use serde_json::Value;
use tiphys_lang::tags::{self, TagError, Unresolved};
use tiphys_lang::{Lookup, Scope, Seed};
use tiphys_model::Time;

use super::found::{Absence, root_of};

/// The variables that the passes draw on.
pub trait Source: Scope {
    fn why_absent(&self, name: &str) -> Option<Absence>;
    fn has_item(&self) -> bool;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Passes {
    /// The first alone. It never fails on an expression.
    Template,
    /// All. An expression that fails, or a step that is unknown, is an error.
    Step,
    /// All, and what cannot be worked out stays as written.
    Hook,
    /// One, with the inputs and the steps.
    Volumes,
    /// The first, for an output's path, which must not lead back to itself.
    Path,
}

impl Passes {
    pub fn run(self, vars: &dyn Source, place: &str, value: Value) -> Result<Value, TagError> {
        let mut fillers = Vec::new();
        loop {
            let mut rendered = value.clone();
            let absent = match self.run_with(vars, place, &fillers, &mut rendered) {
                Err(TagError::Absent(name)) => name,
                result => return result.map(|()| rendered),
            };
            let is_new = fillers.iter().all(|(name, _)| *name != absent);
            // Only once it is needed as text, since `??` must see nil.
            let filler = match vars.why_absent(&absent) {
                Some(Absence::NoItems) if is_new => "[]",
                Some(Absence::Unwritten) if is_new && self == Self::Hook => "",
                _ => return Err(TagError::Absent(absent)),
            };
            fillers.push((absent, filler));
        }
    }

    fn run_with(
        self,
        vars: &dyn Source,
        place: &str,
        fillers: &[(String, &'static str)],
        value: &mut Value,
    ) -> Result<(), TagError> {
        let pass = |hidden| Pass { vars, place, fillers, hidden };
        if self == Self::Volumes {
            let of_the_pod = &["pod", "node", "outputs", "retries", "lastRetry"];
            return tags::render_json_once(value, &pass(of_the_pod), Unresolved::Keep);
        }
        if self == Self::Path {
            return tags::render_json(value, &pass(&["steps", "tasks", "outputs"]), Unresolved::Keep);
        }
        tags::render_json(value, &pass(&["steps", "tasks", "item"]), Unresolved::Keep)?;
        if self == Self::Template {
            return Ok(());
        }
        let mode = if self == Self::Step { Unresolved::Fail } else { Unresolved::Keep };
        tags::render_json_once(value, &pass(&["item"]), mode)?;
        if vars.has_item() { tags::render_json_once(value, &pass(&[]), mode) } else { Ok(()) }
    }
}

/// What one pass sees.
struct Pass<'a> {
    vars: &'a dyn Source,
    place: &'a str,
    fillers: &'a [(String, &'static str)],
    /// By the first word of their names.
    hidden: &'static [&'static str],
}

impl Pass<'_> {
    fn sees(&self, name: &str) -> bool {
        !self.hidden.contains(&root_of(name)) || matches!(name, "steps.name" | "tasks.name")
    }
}

impl Scope for Pass<'_> {
    fn get(&self, name: &str) -> Lookup<'_> {
        match self.fillers.iter().find(|(absent, _)| absent == name) {
            _ if !self.sees(name) => Lookup::Unknown,
            Some((_, filler)) => Lookup::Text((*filler).into()),
            None => self.vars.get(name),
        }
    }

    fn get_in_pod(&self, name: &str) -> Lookup<'_> {
        match self.get(name) {
            Lookup::Text(_) if self.fillers.iter().all(|(absent, _)| absent != name) => {
                self.vars.get_in_pod(name)
            }
            other => other,
        }
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        if self.sees(prefix) { self.vars.names(prefix) } else { Vec::new() }
    }

    fn now(&self) -> Time {
        self.vars.now()
    }

    fn random_seed(&self) -> Seed {
        self.vars.random_seed().at(self.place).at(self.hidden.concat())
    }
}
