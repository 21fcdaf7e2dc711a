//! Looking up one variable, and rendering a text. Nothing is gathered in advance.

use std::cell::Cell;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tiphys_lang::plan::Body;
use tiphys_lang::{Lookup, Scope, Seed, gofmt, tags};
use tiphys_model::{Node, Phase, Role, Text, Time};

use super::facts::Facts;
use super::found::{Absence, FAILURES, Found, STATUS, names_in, root_of, value_in};
use super::item::Item;
use super::passes::{Passes, Source};
use super::siblings;
use crate::error::{InField, Result};
use crate::rows::boundary_path;
use crate::{Error, names};

const DURATION: &str = "workflow.duration";

pub struct Vars<'a> {
    facts: Facts<'a>,
    frame: Frame<'a>,
    /// The node that the text is evaluated for.
    subject: &'a Node,
    item: Option<&'a Item>,
    /// Names that come before all others.
    extra: Vec<(String, String)>,
    passes: Passes,
    /// For an output that has a default: whether it has read something that no item of a loop gave.
    /// Argo fails on that and takes the default, so we make up nothing.
    default_is_due: Option<Cell<bool>>,
    has_read_clock: Cell<bool>,
}

/// Whose inputs and steps are in scope.
#[derive(Clone, Copy)]
enum Frame<'a> {
    /// Nobody's: the text stands in the workflow's spec.
    Workflow,
    Node(&'a Node),
    /// Those of a node in the parent shard, which copied what we read.
    Captured,
}

impl<'a> Vars<'a> {
    /// For text inside the template of `node`.
    pub fn inside(facts: Facts<'a>, node: &'a Node) -> Self {
        let frame = if node.role == Role::Root { Frame::Workflow } else { Frame::Node(node) };
        Self::new(facts, frame, node, Passes::Step)
    }

    /// For text at the site that calls `node`, which need not be in the tree yet.
    pub fn at_site(facts: Facts<'a>, node: &'a Node) -> Self {
        let frame = match boundary_path(node) {
            Some(boundary) => facts.tree.get(&boundary).map_or(Frame::Captured, Frame::Node),
            None => Frame::Workflow,
        };
        let is_step = !matches!(node.role, Role::Entry | Role::Hook | Role::Exit);
        Self::new(facts, frame, node, if is_step { Passes::Step } else { Passes::Hook })
    }

    fn new(facts: Facts<'a>, frame: Frame<'a>, subject: &'a Node, passes: Passes) -> Self {
        Self {
            facts,
            frame,
            subject,
            item: None,
            extra: Vec::new(),
            passes,
            default_is_due: None,
            has_read_clock: Cell::default(),
        }
    }

    pub fn with_item(self, item: Option<&'a Item>) -> Self {
        Self { item, ..self }
    }

    pub fn with(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.extra.push((name.into(), value.into()));
        self
    }

    /// Renders as Argo does a whole template before it runs: no step has ended, and what cannot be
    /// worked out stays as written.
    pub fn before_steps(self) -> Self {
        Self { passes: Passes::Template, ..self }
    }

    /// Renders only what a template hands down to `spec.volumes`.
    pub fn for_volumes(self) -> Self {
        Self { passes: Passes::Volumes, ..self }
    }

    pub fn with_default(self, has_default: bool) -> Self {
        Self { default_is_due: has_default.then(Cell::default), ..self }
    }

    pub fn default_is_due(&self) -> bool {
        self.default_is_due.as_ref().is_some_and(Cell::get)
    }

    /// Whether what has been evaluated so far could come out otherwise later, with nothing but time passing.
    pub fn has_read_clock(&self) -> bool {
        self.has_read_clock.get()
    }

    pub fn render(&self, text: &str) -> Result<String> {
        self.render_at(text, text)
    }

    /// Random functions draw other values at each `place`.
    pub fn render_at(&self, place: &str, text: &str) -> Result<String> {
        if !text.contains("{{") {
            return Ok(text.to_owned());
        }
        match self.render_json(place, text.into())? {
            Value::String(text) => Ok(text),
            _ => unreachable!("a string renders as a string"),
        }
    }

    /// The same for a value that is kept. A large one that is only passed on is not copied.
    pub fn render_value(&self, place: &str, text: &str) -> Result<Text> {
        let sees_all = matches!(self.passes, Passes::Step | Passes::Hook);
        match tags::sole_tag(text).and_then(|name| self.find(name)) {
            Some(Found::Text(value)) if sees_all && value.shared().is_some() && !value.has_tags() => {
                Ok(value.into_owned())
            }
            _ => self.render_at(place, text).map(Text::from),
        }
    }

    pub fn render_json(&self, place: &str, value: Value) -> Result<Value> {
        Ok(self.passes.run(self, place, value)?)
    }

    /// Substitutes each text of a record.
    pub fn render_record<T: Serialize + DeserializeOwned>(&self, place: &str, record: &T) -> Result<T> {
        serde_json::from_value(self.render_json(place, json!(record))?).map_err(Error::invalid)
    }

    pub fn number(&self, field: &str, text: &Option<String>) -> Result<Option<i64>> {
        let Some(text) = self.render_field(field, text)? else { return Ok(None) };
        text.trim()
            .parse()
            .map(Some)
            .map_err(|_| Error::Invalid(format!("{field}: '{text}' is not a whole number")))
    }

    pub fn duration(&self, field: &str, text: &Option<String>) -> Result<Option<Duration>> {
        let Some(text) = self.render_field(field, text)? else { return Ok(None) };
        let parse =
            |text: &str| tiphys_lang::duration::parse_argo(text).map_err(Error::invalid).in_field(field);
        Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose()
    }

    fn render_field(&self, field: &str, text: &Option<String>) -> Result<Option<String>> {
        text.as_deref().map(|text| self.render_at(field, text)).transpose()
    }

    /// Like [`Scope::get`], but tells why a variable has no value.
    pub fn find(&self, name: &str) -> Option<Found<'_>> {
        if let Some((_, value)) = self.extra.iter().find(|(extra, _)| extra == name) {
            return Some(Found::text(value));
        }
        match (name.split_once('.').unwrap_or((name, "")), self.frame) {
            (("workflow", _), _) => self.workflow(name),
            (("item", ""), _) => self.item.map(|item| Found::text(item.text())),
            (("item", key), _) => self.item?.member(key).map(Found::text),
            (_, Frame::Workflow) => None,
            (_, Frame::Node(frame)) => self
                .of_owner(name)
                .or_else(|| self.of_caller(frame, name))
                .or_else(|| self.in_frame(frame, name)),
            (_, Frame::Captured) => {
                self.of_owner(name).or_else(|| self.facts.tree.top().data.vars.get(name).map(Found::stored))
            }
        }
    }

    pub fn absence(&self, name: &str) -> Option<Absence> {
        match self.find(name)? {
            Found::Absent(absence) => Some(absence),
            _ => None,
        }
    }

    fn workflow(&self, name: &str) -> Option<Found<'a>> {
        let (facts, top) = (self.facts, self.facts.tree.top());
        if let Some(value) = facts.program.globals.get(name) {
            return Some(Found::held(value));
        }
        match name {
            STATUS | FAILURES if top.data.vars.contains_key(name) => {
                top.data.vars.get(name).map(Found::stored)
            }
            STATUS => Some(Found::text(Phase::Running.as_str())),
            DURATION => Some(Found::text(format!("{:.6}", facts.now.since(facts.started_at).as_secs_f64()))),
            _ => value_in(&top.data.outputs, name.strip_prefix("workflow.outputs.")?),
        }
    }

    /// An inline template is part of its caller's text, so Argo gives it the caller's value of these.
    fn of_caller(&self, frame: &Node, name: &str) -> Option<Found<'a>> {
        let is_shared = matches!(name, "node.name" | "steps.name" | "tasks.name" | "inputs.parameters");
        if !is_shared || !self.facts.program.plan[frame.template?].name.is_empty() {
            return None;
        }
        match Vars::at_site(self.facts, frame).find(name)? {
            Found::Text(text) => Some(Found::text(text.into_owned())),
            _ => None,
        }
    }

    fn in_frame(&self, frame: &'a Node, name: &str) -> Option<Found<'a>> {
        let (program, inputs) = (self.facts.program, &frame.data.inputs);
        match name.split_once('.').unwrap_or((name, "")) {
            ("inputs", rest @ ("parameters" | "parameters.json")) => value_in(inputs, rest).or_else(|| {
                let parameters: Vec<_> = inputs.parameters.iter().map(|input| json!(input)).collect();
                Some(Found::text(gofmt::parameters_json(&parameters)))
            }),
            ("inputs", rest) => value_in(inputs, rest),
            ("outputs", rest) => {
                let outputs = &program.plan[frame.template?].outputs;
                match rest.strip_suffix(".path")?.split_once('.')? {
                    ("parameters", name) => outputs
                        .parameters
                        .iter()
                        .find(|p| p.name == name)?
                        .value_from
                        .as_ref()?
                        .path
                        .as_deref(),
                    ("artifacts", name) => outputs.artifacts.iter().find(|a| a.name == name)?.text("path"),
                    _ => None,
                }
                .map(|path| {
                    let vars = Vars { passes: Passes::Path, ..Vars::inside(self.facts, frame) };
                    Found::text(vars.render(path).unwrap_or_else(|_| path.to_owned()))
                })
            }
            ("pod", "name") => {
                let template = &program.plan[frame.template?];
                let has_pod =
                    template.body.is_pod() && (template.retry.is_none() || frame.role == Role::Attempt);
                has_pod.then(|| Found::text(names::would_be_pod_name(program, frame)))
            }
            ("node", "name") => Some(Found::text(names::call_name(frame))),
            (kind @ ("steps" | "tasks"), "name") => self.own_name(frame, kind),
            ("steps" | "tasks", rest)
                if self.default_is_due.is_some() && siblings::is_made_up(self.facts, frame, rest) =>
            {
                Some(Found::Absent(Absence::NoItems))
            }
            ("steps" | "tasks", rest) => {
                let (step, field) = rest.split_once('.')?;
                self.field_of(siblings::named(self.facts, frame, step)?, field)
            }
            ("retries" | "lastRetry", _) => frame.data.vars.get(name).map(Found::stored),
            _ => None,
        }
    }

    fn field_of(&self, step: &'a Node, field: &str) -> Option<Found<'a>> {
        siblings::field_of(self.facts, step, field, |text| {
            Vars::at_site(self.facts, step).before_steps().render(text).ok()
        })
    }

    /// `steps.name` or `tasks.name`. To Argo the entrypoint and a hook are steps without a name.
    fn own_name(&self, frame: &'a Node, kind: &str) -> Option<Found<'a>> {
        let call = match frame.role {
            Role::Attempt => self.facts.tree.get(&frame.path.parent()?)?,
            _ => frame,
        };
        if matches!(call.role, Role::Entry | Role::Hook | Role::Exit) {
            return (kind == "steps").then(|| Found::text(""));
        }
        let plan = &self.facts.program.plan;
        let is_task = matches!(plan[plan[call.site?].owner?].body, Body::Dag(_));
        (is_task == (kind == "tasks")).then(|| Found::text(names::local_name(call)))
    }

    /// A hook sees its owner under the name of the owner's site, even if the owner is one item of many.
    fn of_owner(&self, name: &str) -> Option<Found<'a>> {
        let owner = self.owner()?;
        let rest = name.strip_prefix("steps.").or(name.strip_prefix("tasks."))?;
        let field = rest.strip_prefix(names::step_name(self.facts.program, owner))?.strip_prefix('.')?;
        // A step that failed before it wrote an output still gets its hooks.
        Some(match self.field_of(owner, field)? {
            Found::Absent(Absence::Unwritten) if field.starts_with("outputs.parameters.") => Found::text(""),
            found => found,
        })
    }

    fn owner(&self) -> Option<&'a Node> {
        let is_caller = !matches!(self.frame, Frame::Node(frame) if frame.path == self.subject.path);
        if !is_caller || self.subject.path.index().is_some() {
            return None;
        }
        self.facts.tree.parent(&self.subject.path).filter(|owner| owner.role != Role::Root)
    }

    /// Those under `prefix`, with or without a value.
    pub fn all_names(&self, prefix: &str) -> Vec<String> {
        let top = self.facts.tree.top();
        let mut names: Vec<_> = match (root_of(prefix), self.frame) {
            ("workflow", _) => (self.facts.program.globals.keys().cloned())
                .chain([STATUS, FAILURES, DURATION].map(String::from))
                .chain(names_in(&top.data.outputs, "workflow.outputs"))
                .collect(),
            ("item", _) => {
                self.item.into_iter().flat_map(Item::keys).map(|key| format!("item.{key}")).collect()
            }
            (_, Frame::Workflow) => Vec::new(),
            (_, Frame::Node(frame)) => self.frame_names(frame, prefix),
            (_, Frame::Captured) => top.data.vars.keys().cloned().collect(),
        };
        if let (Some(owner), kind @ ("steps" | "tasks")) = (self.owner(), root_of(prefix)) {
            names.extend(siblings::names_of(self.facts, kind, owner));
        }
        names.extend(self.extra.iter().map(|(name, _)| name.clone()));
        names.retain(|name| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('.')));
        names.retain(|name| self.find(name).is_some());
        names.sort();
        names.dedup();
        names
    }

    fn frame_names(&self, frame: &Node, prefix: &str) -> Vec<String> {
        if matches!(root_of(prefix), "steps" | "tasks") {
            let own = format!("{}.name", root_of(prefix));
            return siblings::names(self.facts, frame, prefix).into_iter().chain([own]).collect();
        }
        let fixed = ["pod.name", "node.name"].map(String::from);
        names_in(&frame.data.inputs, "inputs").chain(frame.data.vars.keys().cloned()).chain(fixed).collect()
    }
}

impl Source for Vars<'_> {
    fn why_absent(&self, name: &str) -> Option<Absence> {
        self.absence(name)
    }

    fn has_item(&self) -> bool {
        self.item.is_some()
    }
}

impl Scope for Vars<'_> {
    fn get(&self, name: &str) -> Lookup<'_> {
        self.has_read_clock.update(|read| read || name == DURATION);
        let found = self.find(name);
        if let (Some(Found::Absent(Absence::NoItems)), Some(is_due)) = (&found, &self.default_is_due)
            // An expression gets a map of those instead.
            && self.names(name).is_empty()
        {
            is_due.set(true);
        }
        found.map_or(Lookup::Unknown, Found::into_lookup)
    }

    fn get_in_pod(&self, name: &str) -> Lookup<'_> {
        match self.frame {
            Frame::Node(frame) if self.of_caller(frame, name).is_some() => {
                self.in_frame(frame, name).map_or(Lookup::Unknown, Found::into_lookup)
            }
            _ => self.get(name),
        }
    }

    /// In Argo a loop that gathered nothing has no parameters by name, so its `outputs.parameters` is `[]`.
    fn names(&self, prefix: &str) -> Vec<String> {
        let mut names = self.all_names(prefix);
        names.retain(|name| self.absence(name) != Some(Absence::NoItems));
        names
    }

    fn now(&self) -> Time {
        self.has_read_clock.set(true);
        self.facts.now
    }

    /// By name rather than path, so that it does not depend on how the run was cut into shards.
    ///
    /// After a manual retry a pod draws anew. A Steps, a DAG and a loop draw the same again, since the
    /// parts of them that succeeded have used those values.
    fn random_seed(&self) -> Seed {
        let (program, subject) = (self.facts.program, self.subject);
        let is_loop =
            matches!(subject.role, Role::Step | Role::Task) && program.site_of(subject).items.is_some();
        let is_pod = !is_loop && subject.template.is_some_and(|id| program.plan[id].body.is_pod());
        let generation = if is_pod { self.facts.generation } else { 0 };
        program.seed().at(generation.to_be_bytes()).at(&subject.name)
    }
}
