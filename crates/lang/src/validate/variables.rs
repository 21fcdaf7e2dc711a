//! Which variables a tag may name, by where it is written.
//!
//! As in Argo, only simple tags under Argo's own prefixes are judged: scripts often carry other
//! templates, and an expression may test whether a variable exists.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::template::is_pod;
use super::values::literal;
use super::{Checker, Purpose, steps};
use crate::calls::{Graph, LOOPS, fits};
use crate::diagnostic::quoted;
use crate::field::{At, Field, list};
use crate::tags::{self, TagError};

const JUDGED: [&str; 6] = ["item.", "steps.", "tasks.", "inputs.", "pod.", "workflow."];

/// The variables under `workflow.`.
pub(super) struct Globals {
    names: BTreeSet<String>,
    /// Any name that starts with one of these is taken on trust.
    open: BTreeSet<&'static str>,
}

impl Globals {
    pub fn new(graph: &Graph<'_>, purpose: Purpose) -> Self {
        let world = graph.world;
        let spec = &world.spec;
        let fixed =
            ["name", "namespace", "uid", "serviceAccountName", "mainEntrypoint", "status", "duration"];
        let mut names: BTreeSet<_> =
            fixed.into_iter().chain(["creationTimestamp", "scheduledTime"]).map(String::from).collect();
        let mut open = BTreeSet::from(["creationTimestamp.", "scheduledTime."]);
        for map in ["parameters", "labels", "annotations"] {
            names.extend([map.to_owned(), format!("{map}.json")]);
        }
        names.extend(names_in(&spec["arguments"]["parameters"]).map(|name| format!("parameters.{name}")));
        let added =
            |key: &str| spec["workflowMetadata"][key].as_object().into_iter().flat_map(|map| map.keys());
        let labels = world.labels.keys().chain(added("labels")).chain(added("labelsFrom"));
        names.extend(labels.map(|key| format!("labels.{key}")));
        names.extend(
            world.annotations.keys().chain(added("annotations")).map(|key| format!("annotations.{key}")),
        );
        names.extend(spec.get("priority").map(|_| "priority".to_owned()));
        if purpose == Purpose::LintTemplate || spec.get("onExit").or(spec.get("hooks")).is_some() {
            names.insert("failures".to_owned());
        }
        for (kind, prefix) in [("parameters", "outputs.parameters."), ("artifacts", "outputs.artifacts.")] {
            let outputs =
                graph.templates.iter().flat_map(|template| list(&template.at.value["outputs"][kind]));
            for name in outputs.filter_map(|output| output["globalName"].as_str()) {
                open.extend(name.contains("{{").then_some(prefix));
                names.insert(format!("{prefix}{name}"));
            }
        }
        if purpose != Purpose::Run {
            // Clients and the controller add these later.
            open.extend(["labels.workflows.argoproj.io/", "annotations.workflows.argoproj.io/"]);
            open.extend((!graph.wanted.is_empty()).then_some("outputs."));
        }
        open.extend((purpose == Purpose::LintTemplate).then_some("parameters."));
        Self { names, open }
    }

    fn has(&self, name: &str) -> bool {
        self.names.contains(name) || self.open.iter().any(|prefix| name.starts_with(prefix))
    }
}

/// A step or task, as the others see it.
pub(super) struct Sibling<'a> {
    pub name: String,
    pub site: At<'a>,
    /// `None` if the template is not known before the run.
    pub callee: Option<&'a Value>,
}

impl Sibling<'_> {
    /// What may follow `steps.<name>.`. `None` for anything.
    fn members(&self) -> Option<Vec<String>> {
        let callee = self.callee?;
        let mut members = vec!["id", "status", "startedAt", "finishedAt", "hostNodeName"];
        let looped = steps::loops(&self.site);
        let set = list(&callee["containerSet"]["containers"]);
        let prints = ["container", "script", "data", "http"].iter().any(|body| callee.get(body).is_some())
            || set.iter().any(|member| looped || member["name"] == "main");
        members.extend(["outputs.result", "exitCode"].into_iter().filter(|_| prints));
        members.extend(looped.then_some("outputs.parameters"));
        members.extend((callee["daemon"] == true).then_some("ip"));
        let declared = ["parameters", "artifacts"].into_iter().flat_map(|kind| {
            names_in(&callee["outputs"][kind]).map(move |name| format!("outputs.{kind}.{name}"))
        });
        Some(members.into_iter().map(str::to_owned).chain(declared).collect())
    }
}

/// The variables of one template.
pub(super) struct Frame<'a> {
    locals: BTreeSet<String>,
    /// `steps` or `tasks`.
    prefix: &'static str,
    siblings: Vec<Sibling<'a>>,
    pub by_name: BTreeMap<String, usize>,
    /// The names of the variables and the siblings that hold tags, and so stand for many.
    patterns: Vec<String>,
    /// An inline template is part of its step's text, so it also sees what the step sees.
    outer: Option<&'a Place<'a>>,
}

impl<'a> Frame<'a> {
    pub fn new(
        template: &At<'_>,
        body: &str,
        siblings: Vec<Sibling<'a>>,
        outer: Option<&'a Place<'a>>,
    ) -> Self {
        let inputs = &template.value["inputs"];
        let mut locals = BTreeSet::from(["steps.name", "tasks.name", "inputs.parameters"].map(String::from));
        locals.extend(names_in(&inputs["parameters"]).map(|name| format!("inputs.parameters.{name}")));
        locals.extend(names_in(&inputs["artifacts"]).map(|name| format!("inputs.artifacts.{name}")));
        if is_pod(body) {
            locals.insert("pod.name".to_owned());
            locals.extend(names_in(&inputs["artifacts"]).map(|name| format!("inputs.artifacts.{name}.path")));
        }
        let by_name = siblings.iter().map(|sibling| sibling.name.clone()).zip(0..).collect();
        let prefix = if body == "dag" { "tasks" } else { "steps" };
        let of_siblings = siblings.iter().filter(|sibling| sibling.name.contains("{{"));
        let patterns = of_siblings
            .map(|sibling| format!("{prefix}.{}.{{{{member}}}}", sibling.name))
            .chain(locals.iter().filter(|name| name.contains("{{")).cloned())
            .collect();
        Self { locals, prefix, siblings, by_name, patterns, outer }
    }
}

/// A template as a whole, or one of its steps.
pub(super) struct Place<'a> {
    frame: &'a Frame<'a>,
    site: Option<&'a Value>,
    item_keys: OnceCell<BTreeSet<String>>,
}

impl<'a> Place<'a> {
    pub fn of(frame: &'a Frame<'a>) -> Self {
        Self { frame, site: None, item_keys: OnceCell::new() }
    }

    pub fn at(frame: &'a Frame<'a>, sibling: usize) -> Self {
        Self { site: Some(frame.siblings[sibling].site.value), ..Self::of(frame) }
    }

    /// Whether `name` can be read here, and the sibling that it belongs to if it does to one.
    fn resolve(&self, name: &str) -> Option<Option<usize>> {
        if self.frame.locals.contains(name) {
            return Some(None);
        }
        let found = if let Some(key) = name.strip_prefix("item.") {
            let any = self.site.is_some_and(|site| site.get("withParam").is_some());
            (any || self.item_keys().contains(key)).then_some(None)
        } else {
            self.split(name).and_then(|(sibling, member)| {
                let index = *self.frame.by_name.get(sibling)?;
                let members = self.frame.siblings[index].members();
                members
                    .is_none_or(|members| members.iter().any(|known| fits(member, known)))
                    .then_some(Some(index))
            })
        };
        let outer = self.frame.outer.filter(|_| !name.contains(".artifacts."));
        let fits_pattern = || self.frame.patterns.iter().any(|pattern| fits(name, pattern)).then_some(None);
        found.or_else(fits_pattern).or_else(|| outer?.resolve(name).map(|_| None))
    }

    /// Whether `name` is an item's, in a step that is no loop, and Argo lets it pass. It takes the keys
    /// of any loop before it in a Steps template.
    fn is_stray_item(&self, name: &str) -> bool {
        let Frame { prefix, siblings, outer, .. } = self.frame;
        let follows_loop =
            || *prefix == "steps" && siblings.iter().any(|sibling| steps::loops(&sibling.site));
        outer.is_none()
            && self.site.is_some_and(|site| LOOPS.iter().all(|key| site.get(key).is_none()))
            && (name == "item" || (name.starts_with("item.") && follows_loop()))
    }

    /// The sibling's name and the rest, for a name under this template's `steps.` or `tasks.`.
    fn split<'n>(&self, name: &'n str) -> Option<(&'n str, &'n str)> {
        name.strip_prefix(self.frame.prefix)?.strip_prefix('.')?.split_once('.')
    }

    fn item_keys(&self) -> &BTreeSet<String> {
        self.item_keys.get_or_init(|| {
            let items = self.site.map_or(&[][..], |site| list(&site["withItems"]));
            let keys: BTreeSet<_> =
                items.iter().filter_map(Value::as_object).flat_map(|item| item.keys()).collect();
            let longest = items.iter().map(|item| list(item).len()).max().unwrap_or(0);
            keys.into_iter().cloned().chain((0..longest).map(|index| format!("[{index}]"))).collect()
        })
    }
}

/// A tag that names another step or task.
pub(super) struct Read {
    pub sibling: usize,
    pub name: String,
    pub field: Field,
    /// The text starts with this tag.
    pub leading: bool,
}

impl Checker<'_> {
    /// Checks every tag under `at`. Whether a sibling has run by then is for the caller to judge.
    pub(super) fn variables(&mut self, at: &At<'_>, place: &Place<'_>) -> Vec<Read> {
        let mut reads = Vec::new();
        for (text, field) in self.texts(at, Some(place)) {
            for name in tags::simple_names(text).collect::<BTreeSet<_>>() {
                let is_judged = JUDGED.iter().any(|prefix| name.starts_with(prefix));
                match self.resolve(name, place) {
                    Some(Some(sibling)) => {
                        let leading = text.strip_prefix("{{").is_some_and(|rest| rest.starts_with(name));
                        reads.push(Read { sibling, name: name.to_owned(), field: field.clone(), leading });
                    }
                    None if place.is_stray_item(name) => {
                        let name = name.escape_debug();
                        self.warning(
                            &field,
                            format!("{{{{{name}}}}} stays as written, as this is not a loop"),
                        );
                    }
                    None if is_judged => {
                        let why = self.explain(name, place);
                        let message = format!("failed to resolve {{{{{}}}}}{why}", name.escape_debug());
                        // The workflow defaults may bring these, and only a run knows them.
                        let is_metadata =
                            name.starts_with("workflow.labels.") || name.starts_with("workflow.annotations.");
                        if is_metadata && self.purpose != Purpose::Run {
                            self.warning(&field, message);
                        } else {
                            self.lack(&field, message);
                        }
                    }
                    _ => {}
                }
            }
        }
        reads
    }

    /// A field that holds the name of a variable, for which Argo needs no braces.
    pub(super) fn variable_name(&mut self, at: &At<'_>, place: &Place<'_>) {
        let Some(name) = literal(at) else { return };
        if !name.starts_with('=') && self.resolve(name.trim(), place).is_none() {
            let why = self.explain(name.trim(), place);
            self.warning(
                &at.field,
                format!("{} is taken for a variable's name, and names none{why}", quoted(&name)),
            );
        }
    }

    /// Checks the expressions under `at`, where the variables are not known.
    pub(super) fn tag_syntax(&mut self, at: &At<'_>) {
        self.texts(at, None);
    }

    /// See [`Place::resolve`].
    pub(super) fn resolve(&self, name: &str, place: &Place<'_>) -> Option<Option<usize>> {
        match name.strip_prefix("workflow.") {
            Some(global) => self.globals.has(global).then_some(None),
            None => place.resolve(name),
        }
    }

    /// The texts under `at` that have tags. Checks their expressions.
    fn texts<'v>(&mut self, at: &At<'v>, place: Option<&Place<'_>>) -> Vec<(&'v str, Field)> {
        let mut texts = Vec::new();
        tagged_texts(at.value, &|| at.field.clone(), &mut texts);
        for (text, field) in &texts {
            tags::expressions(text).for_each(|source| self.expression_tag(source, field, place));
        }
        texts
    }

    fn explain(&self, name: &str, place: &Place<'_>) -> String {
        let frame = place.frame;
        if name == "workflow.failures" {
            ": it exists only in an exit handler".to_owned()
        } else if name.starts_with("workflow.") {
            self.suggest(name, self.globals.names.iter().map(|known| format!("workflow.{known}")))
        } else if name.starts_with("item.") && place.item_keys().is_empty() {
            ": it exists only in a step that loops over maps, which passes it on as an argument".to_owned()
        } else if name.starts_with("item.") {
            self.suggest(name, place.item_keys().iter().map(|key| format!("item.{key}")))
        } else if let Some((sibling, _)) = place.split(name) {
            let Some(index) = frame.by_name.get(sibling) else {
                let hint = self.suggest(sibling, frame.by_name.keys());
                return format!(
                    ": none of this template's {} is named {}{hint}",
                    frame.prefix,
                    quoted(sibling)
                );
            };
            let members = frame.siblings[*index].members().into_iter().flatten();
            self.suggest(name, members.map(|member| format!("{}.{sibling}.{member}", frame.prefix)))
        } else {
            self.suggest(name, &frame.locals)
        }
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

fn names_in(declared: &Value) -> impl Iterator<Item = &str> {
    list(declared).iter().filter_map(|one| one["name"].as_str())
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
