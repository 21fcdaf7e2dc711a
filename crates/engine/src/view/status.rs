//! Argo's `status` of a Workflow, from a picture of its run.
//!
//! [`status`] is what the object shows, and is bounded whatever names, messages and parameters hold.
//! `program` is `None` for a run whose spec is invalid.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use tiphys_lang::gofmt;
use tiphys_model::{Halt, Lock, LockStanding, Node, Path, Phase, Picture, State, Text, Wait};

use super::nodes;
use crate::Program;

/// The rows to ask the store for. About this many ordinary nodes fit [`BODY_BYTES`].
pub const STATUS_ROWS: usize = 300;

pub const CUT_MARK: &str = Text::CUT_MARK;

/// For the workflow's outputs, its nodes and its templates, in that order. With the header's share this
/// stays under 200 KiB, which leaves room for the spec within 256 KiB.
const BODY_BYTES: usize = 168 * 1024;
const OUTPUTS_BYTES: usize = 96 * 1024;
/// For each of the header's other parts that hold users' text.
const PART_BYTES: usize = 8 * 1024;
const LONG_TEXT: usize = 4096;
/// No shorter than the name of an object, which clients look up.
const SHORT_TEXT: usize = 256;

const POSTPONED: &str =
    "Workflow processing has been postponed because too many workflows are already running";

/// The status for the Workflow object.
pub fn status(program: Option<&Program>, picture: &Picture) -> Value {
    let mut status = header(program, picture);
    for part in ["message", "synchronization", "resourcesDuration", "artifactRepositoryRef"] {
        if status.get_mut(part).is_some_and(|value| !shorten_to(value, PART_BYTES)) {
            status.remove(part);
        }
    }
    let mut room = BODY_BYTES;
    if let Some(outputs) = status.get_mut("outputs") {
        if !shorten_to(outputs, OUTPUTS_BYTES) {
            *outputs = json!({"result": CUT_MARK});
        }
        room -= size(outputs);
    }
    let Some(program) = program else { return status.into() };
    let shown = bounded_nodes(program, picture, room);
    room = room.saturating_sub(size(&json!(shown)));
    // A part of one would mislead.
    for (field, copy) in copies_of_templates(program) {
        if let Some(left) = room.checked_sub(size(&copy)) {
            room = left;
            status.insert(field.into(), copy);
        }
    }
    with_nodes(status, Some(shown))
}

/// Whether [`status`] has had to shorten the workflow's outputs.
pub fn has_cut_outputs(status: &Value) -> bool {
    fn is_cut(value: &Value) -> bool {
        match value {
            Value::String(text) => text.ends_with(CUT_MARK),
            Value::Array(items) => items.iter().any(is_cut),
            Value::Object(fields) => fields.values().any(is_cut),
            _ => false,
        }
    }
    is_cut(&status["outputs"])
}

/// What the status keeps of the objects that the workflow refers to.
fn copies_of_templates(program: &Program) -> impl Iterator<Item = (&'static str, Value)> {
    let plan = &program.plan;
    let templates: Map<_, _> =
        plan.stored_templates().map(|(key, raw)| (key.to_owned(), raw.clone())).collect();
    let spec = plan.referenced_templates.as_ref().map(|templates| {
        let mut spec = plan.spec.clone();
        spec["templates"] = json!(templates);
        ("storedWorkflowTemplateSpec", spec)
    });
    (!templates.is_empty()).then(|| ("storedTemplates", templates.into())).into_iter().chain(spec)
}

/// Argo also lists its GC pods here, and we have none.
fn artifact_gc_status(program: &Program) -> Value {
    let mut outputs = program.plan.templates.iter().flat_map(|template| &template.outputs.artifacts);
    let is_specified = program.plan.spec.get("artifactGC").is_some()
        || outputs.any(|artifact| artifact.fields.contains_key("artifactGC"));
    (!is_specified).then(|| json!({"notSpecified": true})).into()
}

/// Where the run's artifacts go. Kubeflow's page finds archived logs by it.
fn artifact_repository_ref(program: &Program) -> Value {
    let settings = &program.spec.settings;
    let mut shown = settings.artifact_repository_ref.clone().unwrap_or_else(|| json!({"default": true}));
    shown["artifactRepository"] = settings.artifact_repository.clone().unwrap_or_else(|| json!({}));
    shown
}

/// The status with every row of the picture, and nothing shortened.
pub fn full_status(program: Option<&Program>, picture: &Picture) -> Value {
    let all = program.map(|program| shown_nodes(program, &picture.rows, picture));
    let mut status = header(program, picture);
    status
        .extend(program.into_iter().flat_map(copies_of_templates).map(|(field, copy)| (field.into(), copy)));
    with_nodes(status, all)
}

/// A shard knows which lock a node waits for, but only the ledger knows how full it is.
fn shown_nodes(program: &Program, rows: &[Node], picture: &Picture) -> Map<String, Value> {
    let mut shown = nodes(program, rows, &picture.summary);
    for standing in &picture.contended {
        let bare = format!("Waiting for {} lock.", standing.lock);
        for node in shown.values_mut().filter(|node| node["message"] == bare) {
            node["message"] = lock_message(std::slice::from_ref(standing)).into();
        }
    }
    shown
}

fn with_nodes(mut status: Map<String, Value>, nodes: Option<Map<String, Value>>) -> Value {
    if let Some(nodes) = nodes.filter(|nodes| !nodes.is_empty()) {
        status.insert("nodes".into(), nodes.into());
    }
    status.into()
}

fn header(program: Option<&Program>, picture: &Picture) -> Map<String, Value> {
    let Picture { run, summary, root, .. } = picture;
    let top = root.as_ref().map(|head| &head.top);
    let has_locks = program.is_some_and(|program| !program.plan.locks.is_empty());
    let awaits_locks = has_locks && top.is_none_or(|top| top.phase == Phase::Pending);
    let phase = if run.phase == Phase::Running && awaits_locks { Phase::Pending } else { run.phase };
    let started_at = match phase {
        Phase::Pending => None,
        _ => run.started_at.max(top.map(|top| top.started_at)).or(run.finished_at),
    };
    let pods_run = !phase.is_terminal() && summary.pods.get(Phase::Running) > 0;
    let mut conditions = vec![condition("PodRunning", pods_run)];
    if phase.is_terminal() {
        conditions.push(condition("Completed", true));
    }

    if let Some(ignored) = program.map(|program| &program.plan.ignored).filter(|ignored| !ignored.is_empty())
    {
        conditions.push(json!({"type": "SpecWarning", "status": "True", "message": ignored.join("; ")}));
    }

    // Go writes a time that is not set as null, and clients index these without looking.
    let times = [("startedAt", started_at), ("finishedAt", run.finished_at)];
    let mut status =
        Map::from_iter(times.map(|(field, time)| (field.into(), time.map(gofmt::rfc3339).into())));
    let mut set = |field: &str, value: Value| {
        if !(value.is_null() || value == "" || value.as_object().is_some_and(Map::is_empty)) {
            status.insert(field.into(), value);
        }
    };
    set("phase", phase.as_str().into());
    set("artifactGCStatus", program.map(artifact_gc_status).into());
    set("artifactRepositoryRef", program.map(artifact_repository_ref).into());
    set("message", message(picture, phase).into());
    set("progress", format!("{}/{}", summary.progress.0, summary.progress.1).into());
    set("estimatedDuration", run.estimated_duration.into());
    set("resourcesDuration", json!(summary.resources));
    set("outputs", json!(top.map(|top| &top.data.outputs)));
    set("persistentVolumeClaims", program.map(|program| crate::claims::status(program, run)).into());
    set("conditions", conditions.into());
    if !phase.is_terminal() {
        set("synchronization", synchronization(picture));
    }
    status
}

fn condition(kind: &str, holds: bool) -> Value {
    json!({"type": kind, "status": if holds { "True" } else { "False" }})
}

fn message(picture: &Picture, phase: Phase) -> String {
    match (picture.run.phase, phase) {
        (Phase::Pending, _) => POSTPONED.into(),
        (_, Phase::Pending) => lock_message(&picture.contended),
        (_, Phase::Running) => draining(picture).unwrap_or_default(),
        _ => picture.run.message.clone(),
    }
}

fn lock_message(contended: &[LockStanding]) -> String {
    let full = contended.iter().find(|standing| standing.size.is_some_and(|size| standing.held >= size));
    match full.or(contended.first()) {
        Some(LockStanding { lock, size: Some(size), held, .. }) => {
            format!("Waiting for {lock} lock. Lock status: {}/{size}", size.saturating_sub(*held))
        }
        Some(LockStanding { lock, .. }) => format!("Waiting for {lock} lock."),
        None => String::new(),
    }
}

/// What holds the barrier of a run that is winding down.
fn draining(picture: &Picture) -> Option<String> {
    let Picture { run, summary, root, .. } = picture;
    let count = |wait| summary.waits.get(&wait).map_or(0, |waiting| waiting.count);
    let cause = match run.halt.max(root.as_ref().and_then(|head| head.top.halt)) {
        Some(Halt::Terminate | Halt::Abandon) => "Terminating",
        Some(Halt::Stop) => "Stopping",
        Some(Halt::Deadline) => "Past its deadline",
        _ if count(Wait::Draining) + count(Wait::Unreachable) > 0 => "Draining",
        _ => return None,
    };
    let counted = |count: u32, what: &str| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
    let mut text = match summary.pods.active() {
        0 => format!("{cause}: waiting for {} to finish", counted(picture.unsealed_shards, "shard")),
        pods => format!(
            "{cause}: waiting for {} in {} to end",
            counted(pods, "pod"),
            counted(picture.unsealed_shards, "shard")
        ),
    };
    if count(Wait::Unreachable) > 0 {
        text += &format!(", {} on an unreachable node", count(Wait::Unreachable));
    }
    Some(text)
}

/// Argo's form: a mutex has one holder, a semaphore has a list, and `waiting` names the present holders.
fn synchronization(picture: &Picture) -> Value {
    let Picture { run, summary, contended, .. } = picture;
    let workflow = format!("{}/{}", run.namespace, run.name);
    let uses = |held: bool| {
        let uses = summary.locks.iter().filter(move |used| used.held == held);
        uses.flat_map(|used| used.locks.iter().map(move |lock| (lock, used)))
    };
    let mut status = json!({});
    let mut list = |lock: &Lock, side: &str, holders: Vec<String>| {
        let (kind, entry) = match lock.is_mutex() {
            true => ("mutex", json!({"mutex": lock.to_string(), "holder": holders.concat()})),
            false => ("semaphore", json!({"semaphore": lock.to_string(), "holders": holders})),
        };
        match &mut status[kind][side] {
            Value::Array(entries) => entries.push(entry),
            empty => *empty = json!([entry]),
        }
    };
    let own_holders = |lock: &Lock| -> Vec<String> {
        let holders = uses(true).filter(|(held, _)| *held == lock).map(|(_, used)| match &used.node_id {
            Some(node) => format!("{workflow}/{node}"),
            None => workflow.clone(),
        });
        holders.collect()
    };
    for lock in uses(true).map(|(lock, _)| lock).collect::<BTreeSet<_>>() {
        list(lock, "holding", own_holders(lock));
    }
    for lock in uses(false).map(|(lock, _)| lock).collect::<BTreeSet<_>>() {
        // The ledger knows holders by workflow, so only this one's can be named by node.
        let standings = contended.iter().filter(|standing| standing.lock == *lock);
        let holders = standings.flat_map(|standing| &standing.holders).flat_map(|holder| {
            Some(own_holders(lock))
                .filter(|nodes| *holder == workflow && !nodes.is_empty())
                .unwrap_or_else(|| vec![holder.clone()])
        });
        list(lock, "waiting", holders.collect());
    }
    status
}

/// Gives up the ends of long texts first, then inputs and outputs, and only then rows.
fn bounded_nodes(program: &Program, picture: &Picture, room: usize) -> Map<String, Value> {
    let mut rows = picture.rows.clone();
    while !rows.is_empty() {
        let mut shown = Value::Object(shown_nodes(program, &rows, picture));
        if !shorten_to(&mut shown, room) {
            drop_values(&mut shown);
        }
        match (size(&shown), shown) {
            (bytes, Value::Object(shown)) if bytes <= room => return shown,
            // A little under the share that would fit, so that one more round is usually the last.
            (bytes, _) => rows = most_telling(&rows, rows.len() * room / bytes * 7 / 8),
        }
    }
    Map::new()
}

/// Clients need the outputs of a Suspend node to resume it.
fn drop_values(nodes: &mut Value) {
    let nodes = nodes.as_object_mut().into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut);
    for node in nodes.filter(|node| node.get("type").is_none_or(|kind| kind != "Suspend")) {
        node.remove("inputs");
        node.remove("outputs");
    }
}

/// At most `limit` rows, each with its ancestors: waiting Suspend nodes, failures, then the shallowest.
fn most_telling(rows: &[Node], limit: usize) -> Vec<Node> {
    let mut ranked: Vec<&Node> = rows.iter().collect();
    ranked.sort_by_key(|row| {
        let waits = matches!(row.state, State::Suspend { .. }) && !row.phase.is_terminal();
        (!waits, !row.phase.is_failure(), row.path.depth())
    });
    let mut kept = BTreeSet::<Path>::new();
    for row in ranked {
        let line = (1..=row.path.depth()).map(|depth| row.path.prefix(depth));
        let new: Vec<Path> = line.filter(|path| !kept.contains(path)).collect();
        if kept.len() + new.len() <= limit {
            kept.extend(new);
        }
    }
    rows.iter().filter(|row| kept.contains(&row.path)).cloned().collect()
}

/// Whether `value` fits in `bytes` once its texts have been cut as far as needed.
fn shorten_to(value: &mut Value, bytes: usize) -> bool {
    size(value) <= bytes
        || [LONG_TEXT, SHORT_TEXT].into_iter().any(|length| {
            cut_texts(value, length);
            size(value) <= bytes
        })
}

/// Leaves whole the ids that tie nodes together, and the names of parameters, which Argo's CRD checks.
fn cut_texts(value: &mut Value, length: usize) {
    match value {
        Value::String(text) if text.len() > length => {
            text.truncate(text.floor_char_boundary(length - CUT_MARK.len()));
            text.push_str(CUT_MARK);
        }
        Value::Array(items) => items.iter_mut().for_each(|item| cut_texts(item, length)),
        Value::Object(fields) => {
            let is_node = fields.contains_key("id");
            for (field, value) in fields {
                match field.as_str() {
                    "id" | "boundaryID" | "children" | "outboundNodes" => {}
                    "name" if !is_node => {}
                    _ => cut_texts(value, length),
                }
            }
        }
        _ => {}
    }
}

/// As the API server stores it: Go writes `<`, `>` and `&` as six bytes each.
fn size(value: &Value) -> usize {
    let text = serde_json::to_vec(value).unwrap_or_default();
    text.len() + 5 * text.iter().filter(|byte| matches!(byte, b'<' | b'>' | b'&')).count()
}

#[cfg(test)]
mod tests;
