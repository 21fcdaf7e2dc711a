//! The variables that tags and expressions see. Nothing is gathered in advance: each is looked up in
//! the tree when it is asked for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::{Value, json};
use tiphys_lang::tags::{self, Unresolved};
use tiphys_lang::{Lookup, Scope, gofmt};
use tiphys_model::{Node, Path, Phase, Role, State, Time, Values};

use super::Shard;
use super::limits::boundary_path;
use crate::names;

pub(super) const STATUS: &str = "workflow.status";
pub(super) const FAILURES: &str = "workflow.failures";
/// The key of `NodeData::vars` under which a fan-out keeps its items' parameters as one list.
pub(super) const ALL_PARAMETERS: &str = "outputs.parameters";

const SIBLING_FIELDS: [&str; 9] = [
    "id",
    "status",
    "ip",
    "exitCode",
    "startedAt",
    "finishedAt",
    "hostNodeName",
    "outputs.result",
    "outputs.exitCode",
];

pub(super) struct Vars<'a> {
    shard: &'a Shard,
    frame: Frame<'a>,
    /// The node that the text is evaluated for.
    subject: &'a Node,
    item: Option<&'a Value>,
    /// Names that come before all others.
    extra: Vec<(String, String)>,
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

impl Shard {
    /// For text inside the template of the node at `path`.
    pub(super) fn vars(&self, path: &Path) -> Vars<'_> {
        let subject = &self.tree[path];
        let frame = if subject.role == Role::Root { Frame::Workflow } else { Frame::Node(subject) };
        Vars { shard: self, frame, subject, item: None, extra: Vec::new() }
    }

    /// For text at the site that calls `node`, which need not be in the tree yet.
    pub(super) fn caller_vars<'a>(&'a self, node: &'a Node) -> Vars<'a> {
        let frame = match boundary_path(node) {
            Some(boundary) => self.tree.get(&boundary).map_or(Frame::Captured, Frame::Node),
            None => Frame::Workflow,
        };
        Vars { shard: self, frame, subject: node, item: None, extra: Vec::new() }
    }
}

fn text<'a>(text: impl Into<Cow<'a, str>>) -> Lookup<'a> {
    Lookup::Text(text.into())
}

fn stored(value: &Value) -> Lookup<'_> {
    match value {
        Value::String(value) => text(value),
        Value::Null => Lookup::Absent,
        other => Lookup::Json(other.clone()),
    }
}

/// An item is text even in an expression, as in Argo.
fn as_text(value: &Value) -> Lookup<'_> {
    value.as_str().map_or_else(|| text(gofmt::to_json(value)), text)
}

/// `parameters.<name>` or `artifacts.<name>` among some inputs or outputs.
fn value_in<'a>(values: &'a Values, name: &str) -> Option<Lookup<'a>> {
    match name.split_once('.')? {
        ("parameters", name) => values.parameter(name)?.value.as_ref().map(text),
        ("artifacts", name) => match (values.artifact(name), name.strip_suffix(".path")) {
            (Some(artifact), _) if artifact.has_location() => Some(Lookup::Json(json!(artifact))),
            (Some(_), _) => Some(Lookup::Absent),
            (None, name) => values.artifact(name?)?.text("path").map(text),
        },
        _ => None,
    }
}

/// The variables that the tags in a value refer to. A value need not be well formed.
fn mentioned_in(value: &str) -> Vec<String> {
    tags::references(value).unwrap_or_default().into_iter().map(|reference| reference.name).collect()
}

fn names_in(values: &Values, prefix: &str) -> impl Iterator<Item = String> {
    let parameters = values.parameters.iter().map(move |p| format!("{prefix}.parameters.{}", p.name));
    parameters.chain(values.artifacts.iter().map(move |a| format!("{prefix}.artifacts.{}", a.name)))
}

impl<'a> Vars<'a> {
    pub fn with_item(self, item: Option<&'a Value>) -> Self {
        Self { item, ..self }
    }

    pub fn with(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.extra.push((name.into(), value.into()));
        self
    }

    pub fn render(&self, text: &str) -> Result<String, String> {
        tags::render(text, self, Unresolved::Fail).map(Cow::into_owned).map_err(|error| error.to_string())
    }

    pub fn number(&self, field: &str, text: &Option<String>) -> Result<Option<i64>, String> {
        let Some(text) = text.as_deref().map(|text| self.render(text)).transpose()? else { return Ok(None) };
        text.trim().parse().map(Some).map_err(|_| format!("{field}: '{text}' is not a whole number"))
    }

    pub fn duration(
        &self,
        field: &str,
        text: &Option<String>,
    ) -> Result<Option<std::time::Duration>, String> {
        let Some(text) = text.as_deref().map(|text| self.render(text)).transpose()? else { return Ok(None) };
        let parse =
            |text: &str| tiphys_lang::duration::parse_argo(text).map_err(|error| format!("{field}: {error}"));
        Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose()
    }

    /// The variables at and under `names` that a child shard cannot work out for itself.
    pub fn capture(&self, names: &[String]) -> BTreeMap<String, Value> {
        let is_local = |name: &String| !matches!(name.split('.').next(), Some("workflow" | "item"));
        let with_members = |name: &String| self.names(name).into_iter().chain([name.clone()]);
        let mut wanted: Vec<_> = names.iter().flat_map(with_members).collect();
        // An expression may go on past an artifact's name, into its fields.
        let wholes = names.iter().filter_map(|name| Some(name.rsplit_once('.')?.0.to_owned()));
        wanted.extend(wholes.filter(|name| name.contains(".artifacts.")));
        // A value that holds tags is expanded once more.
        let mut inner = Vec::new();
        for name in &wanted {
            if let Lookup::Text(value) = self.get(name) {
                inner.extend(mentioned_in(&value).iter().flat_map(with_members));
            }
        }
        let mut vars = BTreeMap::new();
        for name in
            wanted.into_iter().chain(inner).filter(is_local).chain([STATUS, FAILURES].map(String::from))
        {
            match self.get(&name) {
                Lookup::Text(value) => vars.insert(name, value.into()),
                Lookup::Json(value) => vars.insert(name, value),
                Lookup::Absent => vars.insert(name, Value::Null),
                Lookup::Unknown => None,
            };
        }
        vars
    }

    fn workflow(&self, name: &str) -> Option<Lookup<'a>> {
        let (shard, top) = (self.shard, self.shard.tree.top());
        if let Some(value) = shard.program.globals.get(name) {
            return Some(text(value));
        }
        match name {
            STATUS | FAILURES if top.data.vars.contains_key(name) => top.data.vars.get(name).map(stored),
            STATUS => Some(text(Phase::Running.as_str())),
            "workflow.duration" => {
                Some(text(format!("{:.6}", shard.now.since(shard.head.started_at).as_secs_f64())))
            }
            _ => value_in(&top.data.outputs, name.strip_prefix("workflow.outputs.")?),
        }
    }

    fn in_frame(&self, frame: &'a Node, name: &str) -> Option<Lookup<'a>> {
        let program = &self.shard.program;
        match name.split_once('.').unwrap_or((name, "")) {
            ("inputs", "parameters" | "parameters.json") if frame.data.inputs.parameter("json").is_none() => {
                Some(text(gofmt::to_json(&json!(frame.data.inputs.parameters))))
            }
            ("inputs", rest) => value_in(&frame.data.inputs, rest),
            ("outputs", rest) => {
                let outputs = &program.plan[frame.template?].outputs;
                match rest.strip_suffix(".path")?.split_once('.')? {
                    ("parameters", name) => {
                        outputs.parameters.iter().find(|p| p.name == name)?.value_from.as_ref()?["path"]
                            .as_str()
                    }
                    ("artifacts", name) => outputs.artifacts.iter().find(|a| a.name == name)?.text("path"),
                    _ => None,
                }
                .map(text)
            }
            ("pod", "name") => names::pod_name(program, frame).map(text),
            ("node", "name") => Some(text(&frame.name)),
            ("steps" | "tasks", "name") => {
                let name = names::display_name(frame);
                Some(text(if frame.role == Role::Attempt { name.rsplit_once('(')?.0 } else { name }))
            }
            ("steps" | "tasks", rest) => {
                let (sibling, field) = rest.split_once('.')?;
                self.of_sibling(
                    self.shard.tree.get(&program.sibling(&frame.path, frame.template?, sibling)?)?,
                    field,
                )
            }
            ("retries" | "lastRetry", _) => frame.data.vars.get(name).map(stored),
            _ => None,
        }
    }

    /// A hook sees its owner under the name of the owner's site, even if the owner is one item of many.
    fn of_owner(&self, name: &str) -> Option<Lookup<'a>> {
        let owner = self.owner()?;
        let rest = name.strip_prefix("steps.").or(name.strip_prefix("tasks."))?;
        self.of_sibling(owner, rest.strip_prefix(&self.shard.program.site_of(owner).name)?.strip_prefix('.')?)
    }

    fn owner(&self) -> Option<&'a Node> {
        let is_caller = !matches!(self.frame, Frame::Node(frame) if frame.path == self.subject.path);
        let owner =
            self.subject.path.parent().filter(|_| is_caller && self.subject.path.index().is_none())?;
        self.shard.tree.get(&owner).filter(|owner| owner.role != Role::Root)
    }

    fn of_sibling(&self, node: &'a Node, field: &str) -> Option<Lookup<'a>> {
        let shard = self.shard;
        if let Some(value) = node.data.vars.get(field) {
            return Some(stored(value));
        }
        // A daemon's Retry node has no attempt's values to show yet, since that attempt still runs.
        let attempt = match &node.state {
            State::Retry(retry) => shard.tree.get(&node.path.child(retry.attempts.saturating_sub(1))),
            _ => None,
        };
        let pod = attempt.unwrap_or(node).pod();
        let found = match field {
            "id" => Some(text(names::node_id(shard.program.name(), attempt.unwrap_or(node)))),
            "status" => Some(text(node.phase.as_str())),
            "startedAt" => Some(text(gofmt::rfc3339(node.started_at))),
            "finishedAt" => node.finished_at.map(|time| text(gofmt::rfc3339(time))),
            "ip" => pod.and_then(|pod| pod.ip.as_ref()).map(text),
            "hostNodeName" => pod.and_then(|pod| pod.host.as_ref()).map(text),
            "exitCode" | "outputs.exitCode" => node.data.outputs.exit_code.as_ref().map(text),
            "outputs.result" => node.data.outputs.result.as_ref().map(text),
            _ => value_in(&node.data.outputs, field.strip_prefix("outputs.")?),
        };
        found.or_else(|| node.phase.is_terminal().then(|| self.in_lieu(node, field)))
    }

    /// What stands for an output that a finished node never gave. Argo waits for it, for ever.
    fn in_lieu(&self, node: &'a Node, field: &str) -> Lookup<'a> {
        let default = || {
            let name = field.strip_prefix("outputs.parameters.")?;
            let declared = &self.shard.program.plan[node.template?].outputs.parameters;
            declared.iter().find(|parameter| parameter.name == name)?.value_from.as_ref()?["default"].as_str()
        };
        default().filter(|_| node.fanout().is_none_or(|fanout| fanout.len == 1)).map_or(Lookup::Absent, text)
    }

    fn sibling_names(&self, kind: &str, name: &str, node: &Node) -> Vec<String> {
        let prefix = format!("{kind}.{name}");
        let declared = node.template.map(|template| &self.shard.program.plan[template].outputs);
        let parameters =
            declared.iter().flat_map(|d| &d.parameters).map(|p| format!("outputs.parameters.{}", p.name));
        let artifacts =
            declared.iter().flat_map(|d| &d.artifacts).map(|a| format!("outputs.artifacts.{}", a.name));
        let fields = SIBLING_FIELDS.map(String::from).into_iter().chain(parameters).chain(artifacts);
        fields
            .filter(|field| self.of_sibling(node, field).is_some())
            .map(|field| format!("{prefix}.{field}"))
            .collect()
    }

    fn frame_names(&self, frame: &Node, prefix: &str) -> Vec<String> {
        let program = &self.shard.program;
        let mut parts = prefix.split('.');
        let (Some(kind @ ("steps" | "tasks")), Some(template)) = (parts.next(), frame.template) else {
            let fixed = ["pod.name", "node.name"].map(String::from);
            return names_in(&frame.data.inputs, "inputs")
                .chain(frame.data.vars.keys().cloned())
                .chain(fixed)
                .collect();
        };
        let siblings = parts.next().map_or_else(|| program.sibling_names(template), |name| vec![name]);
        let names = |name| {
            let node = self.shard.tree.get(&program.sibling(&frame.path, template, name)?)?;
            Some(self.sibling_names(kind, name, node))
        };
        siblings.into_iter().filter_map(names).flatten().collect()
    }
}

impl Scope for Vars<'_> {
    fn get(&self, name: &str) -> Lookup<'_> {
        if let Some((_, value)) = self.extra.iter().find(|(extra, _)| extra == name) {
            return text(value);
        }
        let found = match (name.split_once('.').unwrap_or((name, "")), self.frame) {
            (("workflow", _), _) => self.workflow(name),
            (("item", ""), _) => self.item.map(as_text),
            (("item", key), _) => self.item.and_then(|item| item.get(key)).map(as_text),
            (_, Frame::Workflow) => None,
            (_, Frame::Node(frame)) => self.of_owner(name).or_else(|| self.in_frame(frame, name)),
            (_, Frame::Captured) => {
                self.of_owner(name).or_else(|| self.shard.tree.top().data.vars.get(name).map(stored))
            }
        };
        found.unwrap_or(Lookup::Unknown)
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        let top = self.shard.tree.top();
        let mut names: Vec<_> = match (prefix.split('.').next(), self.frame) {
            (Some("workflow"), _) => (self.shard.program.globals.keys().cloned())
                .chain([STATUS, FAILURES, "workflow.duration"].map(String::from))
                .chain(names_in(&top.data.outputs, "workflow.outputs"))
                .collect(),
            (Some("item"), _) => self
                .item
                .and_then(Value::as_object)
                .into_iter()
                .flatten()
                .map(|(key, _)| format!("item.{key}"))
                .collect(),
            (_, Frame::Workflow) => Vec::new(),
            (_, Frame::Node(frame)) => self.frame_names(frame, prefix),
            (_, Frame::Captured) => top.data.vars.keys().cloned().collect(),
        };
        if let (Some(owner), Some(kind @ ("steps" | "tasks"))) = (self.owner(), prefix.split('.').next()) {
            names.extend(self.sibling_names(kind, &self.shard.program.site_of(owner).name, owner));
        }
        names.extend(self.extra.iter().map(|(name, _)| name.clone()));
        names.retain(|name| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('.')));
        names.retain(|name| self.get(name) != Lookup::Unknown);
        names.sort();
        names.dedup();
        names
    }

    fn now(&self) -> Time {
        self.shard.now
    }

    /// By name rather than path, so that it does not depend on how the run was cut into shards.
    fn seed(&self) -> u64 {
        let generation = self.shard.head.generation.to_be_bytes();
        let uid = self.shard.program.spec.source.metadata("uid");
        names::fnv64(uid.bytes().chain(generation).chain(self.subject.name.bytes()))
    }
}
