//! The metrics of leadership, workers, runs and locks.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use serde_json::Value;
use tiphys_model::control::Batch;
use tiphys_model::mail::ToShard;
use tiphys_model::{Key, Lock, Phase, Run, Wait};

use super::passing::{show_large_runs, show_pods, workflow_failed};
use super::series::{Labels, bounded, to_labels};

const LEADER: &str = "tiphys_leader";
pub(crate) const WORKERS: &str = "tiphys_workers";
pub(crate) const SLOTS_UNOWNED: &str = "tiphys_slots_unowned";
const SLOTS_MOVED: &str = "tiphys_slots_moved_total";
pub(crate) const SHARDS: &str = "tiphys_shards";
const SHARDS_CREATED: &str = "tiphys_shards_created_total";
pub(crate) const WORKFLOWS: &str = "tiphys_workflows";
pub(crate) const QUEUED: &str = "tiphys_workflows_queued";
const FINISHED: &str = "tiphys_workflows_finished_total";
const LEFT_ALONE: &str = "tiphys_workflows_left_alone_total";
pub(crate) const WAITING: &str = "tiphys_waiting";
pub(crate) const POOL_PODS: &str = "tiphys_pool_pods";
pub(crate) const POOL_BACKLOG: &str = "tiphys_pool_backlog";
pub(crate) const DRAINING: &str = "tiphys_draining_longest_seconds";
pub(crate) const STALLED: &str = "tiphys_stalled_longest_seconds";
const DRAIN_TIME: &str = "tiphys_drain_duration_seconds";
pub(crate) const LOCKS_HELD: &str = "tiphys_locks_held";
pub(crate) const LOCKS_WANTED: &str = "tiphys_locks_wanted";
const GRANTED: &str = "tiphys_permits_granted_total";
const STATUS_WRITES: &str = "tiphys_status_writes_total";
pub(crate) const DUE: &str = "tiphys_workflows_due";
const BATCH_TIME: &str = "tiphys_mailbox_step_duration_seconds";
const RELOADS: &str = "tiphys_mailbox_reloads_total";

const ARGO_LEADER: &str = "argo_workflows_is_leader";
pub(crate) const ARGO_GAUGE: &str = "argo_workflows_gauge";
/// The same under its name before Argo 3.6, which dashboards still use.
pub(crate) const ARGO_COUNT: &str = "argo_workflows_count";
pub(crate) const ARGO_PODS: &str = "argo_workflows_pods_gauge";
pub(crate) const ARGO_CONDITION: &str = "argo_workflows_workflow_condition";
pub(crate) const ARGO_QUEUE: &str = "argo_workflows_queue_depth_gauge";
pub(crate) const ARGO_LOCKS_HELD: &str = "argo_workflows_locks_held";
pub(crate) const ARGO_LOCKS_PENDING: &str = "argo_workflows_locks_pending";
const ARGO_LOCKS_TAKEN: &str = "argo_workflows_locks_taken_total";
const ARGO_TOTAL: &str = "argo_workflows_total_count";
const ARGO_OF_TEMPLATE: &str = "argo_workflows_workflowtemplate_triggered_total";
pub const ARGO_TEMPLATE_RUNTIME: &str = "argo_workflows_workflowtemplate_runtime";
const ARGO_OPERATION: &str = "argo_workflows_operation_duration_seconds";

pub(crate) const PHASES: [Phase; 5] =
    [Phase::Pending, Phase::Running, Phase::Succeeded, Phase::Failed, Phase::Error];

pub(super) fn describe() {
    for (name, help) in [
        (LEADER, "1 on the replica that leads."),
        (ARGO_LEADER, "1 on the replica that leads."),
        (WORKERS, "Workers that are connected to the leader."),
        (SLOTS_UNOWNED, "Slots that no worker is known to work on."),
        (QUEUED, "Workflows that wait under the controller's or their namespace's parallelism."),
        (DRAINING, "For how long the oldest halted run has held its barrier."),
        (
            STALLED,
            "The longest that a run has stood still, with no running pod, lock, namespace's limit, pause or backoff.",
        ),
        (POOL_BACKLOG, "Pooled items that have yet to start."),
        (LOCKS_HELD, "Holds on mutexes and semaphores."),
        (LOCKS_WANTED, "Holds on mutexes and semaphores that are waited for."),
        (DUE, "Workflows that wait for the leader to look at them."),
    ] {
        describe_gauge!(name, help);
        gauge!(name).increment(0);
    }
    for (name, help) in [
        (SHARDS, "Unsealed shards by worker. A busy one has pods, reads or timers."),
        (WORKFLOWS, "Runs whose Workflow object exists, by phase."),
        (WAITING, "Nodes and items that have not ended, by what they wait for."),
        (POOL_PODS, "The pods of pools, by phase."),
        (ARGO_GAUGE, "Workflows by phase."),
        (ARGO_COUNT, "Workflows by phase."),
        (ARGO_PODS, "Pods of runs under way, by phase."),
        (ARGO_CONDITION, "Runs under way, by whether they have a running pod."),
        (ARGO_QUEUE, "Workflows that wait for the leader to look at them."),
        (ARGO_LOCKS_HELD, "Holds on each lock."),
        (ARGO_LOCKS_PENDING, "Holds on each lock that are waited for."),
    ] {
        describe_gauge!(name, help);
    }
    for (name, help) in [
        (SLOTS_MOVED, "Slots that were given a new owner or epoch."),
        (SHARDS_CREATED, "Shards that were made, root shards included."),
        (LEFT_ALONE, "Sightings of unfinished Workflows that another controller or database started."),
        (RELOADS, "Times that the leader dropped its memory after an error or a doubt."),
    ] {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    describe_counter!(FINISHED, "Runs that were given a final phase.");
    describe_counter!(GRANTED, "Permits that the ledger granted, by kind of limit.");
    describe_counter!(STATUS_WRITES, "Writes to Workflow objects, by result.");
    describe_counter!(ARGO_LOCKS_TAKEN, "Holds that were granted on each lock.");
    describe_counter!(ARGO_TOTAL, "Workflows that entered each phase.");
    describe_counter!(ARGO_OF_TEMPLATE, "Workflows with a workflowTemplateRef that entered each phase.");
    describe_histogram!(ARGO_TEMPLATE_RUNTIME, "Seconds that workflows with a workflowTemplateRef took.");
    describe_histogram!(DRAIN_TIME, "From the halt of a run to its barrier.");
    describe_histogram!(BATCH_TIME, "From reading the leader's mailbox to landing the batch.");
    describe_histogram!(ARGO_OPERATION, "How long the leader takes to look at one workflow.");
    for name in [DRAIN_TIME, BATCH_TIME, ARGO_OPERATION] {
        _ = histogram!(name);
    }
    for state in ["busy", "waiting"] {
        gauge!(SHARDS, "state" => state, "worker" => "none").increment(0);
    }
    for phase in [Phase::Pending, Phase::Running] {
        gauge!(POOL_PODS, "phase" => phase.as_str()).increment(0);
    }
    for wait in Wait::ALL {
        gauge!(WAITING, "reason" => format!("{wait:?}")).increment(0);
    }
    for phase in PHASES {
        gauge!(WORKFLOWS, "phase" => phase.as_str()).increment(0);
        if phase.is_terminal() {
            counter!(FINISHED, "phase" => phase.as_str()).increment(0);
        }
    }
    for limit in ["template", "locks", "namespace", "parallelism", "pool", "unscheduled"] {
        counter!(GRANTED, "limit" => limit).increment(0);
    }
    for result in ["ok", "conflict", "error"] {
        counter!(STATUS_WRITES, "result" => result).increment(0);
    }
}

pub(crate) fn lock_labels(lock: &Lock) -> Labels {
    let (storage, namespace, name) = match lock {
        Lock::Mutex { namespace, name } => ("configmap", namespace, name.clone()),
        Lock::ConfigMap { namespace, name, key } => ("configmap", namespace, format!("{name}/{key}")),
        Lock::DatabaseMutex { namespace, name } | Lock::DatabaseSemaphore { namespace, name } => {
            ("database", namespace, name.clone())
        }
    };
    let kind = if lock.is_mutex() { "mutex" } else { "semaphore" };
    let short = |text: &str| text.chars().take(253).collect();
    vec![
        ("type", kind.into()),
        ("storage", storage.into()),
        ("lock_name", short(&name)),
        ("namespace", short(namespace)),
    ]
}

pub(crate) fn leading(leads: bool) {
    gauge!(LEADER).set(u8::from(leads));
    gauge!(ARGO_LEADER).set(u8::from(leads));
    show_large_runs([]);
    show_pods([]);
}

pub(crate) fn slots_moved(count: usize) {
    counter!(SLOTS_MOVED).increment(count as u64);
}

pub(crate) fn mailbox_reloaded() {
    counter!(RELOADS).increment(1);
}

pub(crate) fn batch_landed(batch: &Batch, took: Duration) {
    histogram!(BATCH_TIME).record(took);
    counter!(SHARDS_CREATED).increment(batch.created.len() as u64);
    for (_, letter) in &batch.letters {
        let ToShard::Grant { key, count } = letter else { continue };
        let (limit, locks) = match key {
            Key::Template(_) => ("template", &[][..]),
            Key::Locks(locks) => ("locks", locks.as_slice()),
            Key::Namespace(_) => ("namespace", &[][..]),
            Key::Override => continue,
            Key::Parallelism => ("parallelism", &[][..]),
            Key::Pool(_) => ("pool", &[][..]),
            Key::Unscheduled => ("unscheduled", &[][..]),
        };
        counter!(GRANTED, "limit" => limit).increment((*count).into());
        for lock in locks {
            let labels = to_labels(&bounded(ARGO_LOCKS_TAKEN, lock_labels(lock)));
            counter!(ARGO_LOCKS_TAKEN, labels).increment((*count).into());
        }
    }
}

/// A Workflow object has been given this phase.
pub(crate) fn entered(namespace: &str, phase: Phase) {
    let labels = bounded(ARGO_TOTAL, vec![("namespace", namespace.into()), ("phase", phase.to_string())]);
    counter!(ARGO_TOTAL, to_labels(&labels)).increment(1);
    if phase.is_failure() {
        workflow_failed(namespace);
    }
}

/// `template` is the Workflow's `workflowTemplateRef`, and `phase` is `None` as it is admitted.
pub(crate) fn entered_from(template: &Value, run: &Run, phase: Option<Phase>) {
    let Some(name) = template["name"].as_str() else { return };
    let mut labels = vec![
        ("cluster_scope", (template["clusterScope"] == true).to_string()),
        ("name", name.chars().take(253).collect()),
        ("namespace", run.namespace.clone()),
    ];
    if let Some((started_at, finished_at)) = run.started_at.zip(run.finished_at)
        && phase.is_some_and(Phase::is_terminal)
    {
        let labels = to_labels(&bounded(ARGO_TEMPLATE_RUNTIME, labels.clone()));
        histogram!(ARGO_TEMPLATE_RUNTIME, labels).record(finished_at.since(started_at));
    }
    labels.push(("phase", phase.map_or("New", Phase::as_str).into()));
    counter!(ARGO_OF_TEMPLATE, to_labels(&bounded(ARGO_OF_TEMPLATE, labels))).increment(1);
}

pub(crate) fn finished(phase: Phase, drained_for: Option<Duration>) {
    counter!(FINISHED, "phase" => phase.as_str()).increment(1);
    if let Some(duration) = drained_for {
        histogram!(DRAIN_TIME).record(duration);
    }
}

pub(crate) fn left_alone() {
    counter!(LEFT_ALONE).increment(1);
}

pub(crate) fn status_written(error: Option<&tiphys_cluster::Error>) {
    let result = match error {
        None => "ok",
        Some(tiphys_cluster::Error::Conflict(_)) => "conflict",
        Some(_) => "error",
    };
    counter!(STATUS_WRITES, "result" => result).increment(1);
}

pub(crate) fn reconciled(took: Duration) {
    histogram!(ARGO_OPERATION).record(took);
}
