//! The metrics of crons, clean-up and events.

use metrics::{counter, describe_counter};
use tiphys_store::Chore;

use super::series::{Labels, bounded, to_labels};
use crate::name::Name;

const TICKS: &str = "tiphys_cron_ticks_total";
const CHORES: &str = "tiphys_chores_total";
const PURGED: &str = "tiphys_archive_purged_runs_total";
const EVENTS: &str = "tiphys_events_total";
const ARGO_TRIGGERED: &str = "argo_workflows_cronworkflows_triggered_total";
const ARGO_ERRORS: &str = "argo_workflows_error_count";
const ARGO_POLICY: &str = "argo_workflows_cronworkflows_concurrencypolicy_triggered";

pub(super) fn describe() {
    describe_counter!(TICKS, "Ticks of CronWorkflows that fired, found the cron invalid, or were refused.");
    describe_counter!(CHORES, "Tries at the clean-up of finished runs, by chore and result.");
    describe_counter!(PURGED, "Runs whose rows were deleted from the archive.");
    describe_counter!(
        EVENTS,
        "Kubernetes events, by whether they were sent, failed or were over the budget."
    );
    describe_counter!(ARGO_TRIGGERED, "Workflows that each CronWorkflow created.");
    describe_counter!(ARGO_POLICY, "Ticks at which Forbid or Replace met an active workflow.");
    describe_counter!(ARGO_ERRORS, "Ticks that found their CronWorkflow invalid, or were refused.");
    count_cron_errors(0, 0);
    for result in ["fired", "invalid", "refused"] {
        counter!(TICKS, "result" => result).increment(0);
    }
    for chore in Chore::ALL {
        for result in ["done", "postponed", "failed", "abandoned"] {
            counter!(CHORES, "chore" => chore.as_str(), "result" => result).increment(0);
        }
    }
    counter!(PURGED).increment(0);
    for result in ["sent", "failed", "dropped"] {
        counter!(EVENTS, "result" => result).increment(0);
    }
}

fn count_cron_errors(invalid: u64, refused: u64) {
    counter!(ARGO_ERRORS, "cause" => "CronWorkflowSpecError").increment(invalid);
    counter!(ARGO_ERRORS, "cause" => "CronWorkflowSubmissionError").increment(refused);
}

fn count_for_cron(metric: &'static str, cron: &Name, mut labels: Labels, count: u64) {
    labels.extend([("name", cron.name.clone()), ("namespace", cron.namespace.clone())]);
    let labels = to_labels(&bounded(metric, labels));
    counter!(metric, labels).increment(count);
}

pub(crate) fn cron_fired(cron: &Name) {
    counter!(TICKS, "result" => "fired").increment(1);
    count_for_cron(ARGO_TRIGGERED, cron, Vec::new(), 1);
}

pub(crate) fn cron_errors(invalid: u64, refused: u64) {
    counter!(TICKS, "result" => "invalid").increment(invalid);
    counter!(TICKS, "result" => "refused").increment(refused);
    count_cron_errors(invalid, refused);
}

pub(crate) fn cron_overlaps(cron: &Name, policy: &str, overlaps: u64) {
    if overlaps > 0 {
        count_for_cron(ARGO_POLICY, cron, vec![("concurrency_policy", policy.to_owned())], overlaps);
    }
}

pub(crate) fn cleanup_tried(chore: Chore, result: &'static str) {
    counter!(CHORES, "chore" => chore.as_str(), "result" => result).increment(1);
}

pub(crate) fn purged() {
    counter!(PURGED).increment(1);
}

pub(crate) fn event(result: &'static str) {
    counter!(EVENTS, "result" => result).increment(1);
}
