//! The `metrics` of a workflow and its templates, evaluated when their node ends. A `realtime`
//! gauge is also evaluated while it runs.

use tiphys_lang::plan::{Metric, MetricKind};
use tiphys_lang::when;
use tiphys_model::{Path, Role, Stage, State};

use super::context::Context;
use super::vars::Vars;
use crate::{Action, Note};

/// Once for each node, as it gets its phase.
pub fn emit_all(cx: &mut Context, path: &Path) {
    emit(cx, path, |_| true);
}

/// For a node that waits.
pub fn emit_realtime(cx: &mut Context, path: &Path) {
    if cx.tree[path].stage == Stage::Body {
        emit(cx, path, |metric| matches!(metric.kind, MetricKind::Gauge { realtime: true, .. }));
    }
}

fn emit(cx: &mut Context, path: &Path, is_due: fn(&&Metric) -> bool) {
    let node = &cx.tree[path];
    let metrics = match (&node.state, node.template) {
        (State::Root(_), _) => &cx.program.plan.metrics,
        // Each attempt counts, and the Retry node above them does not.
        (state, _) if !state.has_body() => return,
        (State::Group | State::Fanout(_) | State::Retry(_), _) | (_, None) => return,
        (_, Some(template)) => &cx.program.plan[template].metrics,
    };
    let metrics: Vec<_> = metrics.iter().filter(is_due).collect();
    if metrics.is_empty() || cx.run.broken.is_some() {
        return;
    }
    let seconds = node.finished_at.unwrap_or(cx.now).since(node.started_at).as_secs_f64();
    let mut vars =
        cx.vars(path).with("status", node.phase.as_str()).with("duration", format!("{seconds:.6}"));
    if node.role == Role::Root {
        vars = vars.with("workflow.status", node.phase.as_str());
    }
    let outputs = &node.data.outputs;
    let named = outputs
        .parameters
        .iter()
        .map(|output| (format!("outputs.parameters.{}", output.name), output.value.as_deref()));
    let others = [("exitCode", outputs.exit_code.as_deref()), ("outputs.result", outputs.result.as_deref())];
    for (name, value) in named.chain(others.map(|(name, value)| (name.to_owned(), value))) {
        vars = vars.with(name, value.unwrap_or_default());
    }
    for (resource, seconds) in node.attempt().iter().flat_map(|attempt| &attempt.resources) {
        vars = vars.with(format!("resourcesDuration.{resource}"), seconds.to_string());
    }
    let notes: Vec<_> = metrics.iter().filter_map(|metric| note(metric, &vars)).collect();
    notes.into_iter().for_each(|note| cx.outbox.act(Action::Note(note)));
    cx.wake_on_next_tick(path);
}

/// `None` if its `when` is false, or it has no number to give. A metric never fails a workflow.
fn note(metric: &Metric, vars: &Vars) -> Option<Note> {
    if let Some(condition) = &metric.when {
        when::evaluate(&vars.render(condition).ok()?).ok().filter(|holds| *holds)?;
    }
    let label = |(key, value): &(String, String)| Some((key.clone(), vars.render(value).ok()?));
    Some(Note::Metric {
        name: metric.name.clone(),
        help: metric.help.clone(),
        labels: metric.labels.iter().map(label).collect::<Option<_>>()?,
        kind: metric.kind.clone(),
        value: vars.render(&metric.value).ok()?.trim().parse().ok()?,
    })
}
