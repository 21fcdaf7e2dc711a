//! What a workflow and a template can both have: retries, locks, metrics and settings for pods.

use super::checker::Checker;
use super::expressions::check_expression;
use super::values::{
    at_most_one, check_condition, check_duration, check_integer, literal, one_of, require,
    require_if_reachable,
};
use crate::diagnostic::quoted;
use crate::field::At;
use crate::{duration, yaml};

/// Those of a template, or of `templateDefaults`.
pub(super) fn check_policies(checker: &mut Checker<'_>, template: &At<'_>) {
    check_retry(checker, &template.get("retryStrategy"));
    check_locks(checker, &template.get("synchronization"));
    check_metrics(checker, &template.get("metrics"));
    check_pod_resources(checker, &template.get("podResources"));
    check_pod_spec_patch(checker, &template.get("podSpecPatch"));
    check_integer(checker, &template.get("parallelism"), 0);
    check_integer(checker, &template.get("activeDeadlineSeconds"), 0);
    check_duration(checker, &template.get("timeout"), duration::parse_go);
    check_duration(checker, &template.get("pendingTimeout"), duration::parse_argo);
    if let Some(memoize) = template.find("memoize") {
        require_if_reachable(checker, &memoize, &["key"]);
        checker.leniently(|checker| check_duration(checker, &memoize.get("maxAge"), duration::parse_go));
        let cache = memoize.get("cache").get("configMap");
        if !cache.has("name") {
            checker.error_if_reachable(&cache.field.key("name"), "is required");
        }
    }
}

pub(super) fn check_retry(checker: &mut Checker<'_>, retry: &At<'_>) {
    one_of(checker, &retry.get("retryPolicy"), &["Always", "OnFailure", "OnError", "OnTransientError"]);
    check_integer(checker, &retry.get("limit"), i64::MIN);
    // These are read only after a failure.
    checker.leniently(|checker| {
        check_expression(checker, &retry.get("expression"));
        let backoff = retry.get("backoff");
        check_integer(checker, &backoff.get("factor"), i64::MIN);
        for key in ["duration", "maxDuration", "cap"] {
            check_duration(checker, &backoff.get(key), duration::parse_argo);
        }
    });
}

pub(super) fn check_locks(checker: &mut Checker<'_>, locks: &At<'_>) {
    for mutex in locks.get("mutexes").items() {
        require_if_reachable(checker, &mutex, &["name"]);
    }
    for semaphore in locks.get("semaphores").items().filter(|semaphore| semaphore.value.is_object()) {
        at_most_one(checker, &semaphore, &["configMapKeyRef", "database"]);
        require_if_reachable(checker, &semaphore.get("configMapKeyRef"), &["name", "key"]);
        require_if_reachable(checker, &semaphore.get("database"), &["key"]);
        if !semaphore.has("configMapKeyRef") && !semaphore.has("database") {
            checker.error_if_reachable(&semaphore.field, "a semaphore needs configMapKeyRef or database");
        }
    }
}

pub(super) fn check_metrics(checker: &mut Checker<'_>, metrics: &At<'_>) {
    const KINDS: [&str; 3] = ["counter", "gauge", "histogram"];
    for metric in metrics.get("prometheus").items().filter(|metric| metric.value.is_object()) {
        require(checker, &metric, &["name", "help"]);
        check_metric_name(checker, &metric.get("name"));
        checker.leniently(|checker| check_condition(checker, &metric.get("when")));
        for label in metric.get("labels").items() {
            require(checker, &label, &["key"]);
            check_metric_name(checker, &label.get("key"));
        }
        for kind in KINDS {
            require(checker, &metric.get(kind), &["value"]);
        }
        if !KINDS.iter().any(|kind| metric.has(kind)) {
            checker.error_if_reachable(&metric.field, "a metric needs counter, gauge or histogram");
        }
        let gauge = metric.get("gauge");
        one_of(checker, &gauge.get("operation"), &["Set", "Add", "Sub"]);
        if gauge.value["realtime"] == true && gauge.text("value").contains("resourcesDuration.") {
            checker.error(&gauge.field.key("value"), "resourcesDuration cannot be used in a realtime gauge");
        }
    }
}

fn check_metric_name(checker: &mut Checker<'_>, at: &At<'_>) {
    let valid = |name: &str| {
        !name.starts_with(|c: char| c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if let Some(name) = literal(at).filter(|name| !valid(name)) {
        let rule = "use only letters, digits and _, and do not start with a digit";
        checker.error(&at.field, format!("{} is not a valid name for Prometheus: {rule}", quoted(&name)));
    }
}

pub(super) fn check_pod_resources(checker: &mut Checker<'_>, resources: &At<'_>) {
    if let Some(claims) = resources.find("claims") {
        checker.error(&claims.field, "a pod's own resources cannot have claims");
    }
    for (name, amount) in resources.get("limits").entries().chain(resources.get("requests").entries()) {
        if name != "cpu" && name != "memory" && !name.starts_with("hugepages-") {
            checker.error(&amount.field, "a pod's own resources can only be cpu, memory and hugepages-*");
        }
    }
}

pub(super) fn check_pod_spec_patch(checker: &mut Checker<'_>, patch: &At<'_>) {
    match literal(patch).map(|text| yaml::parse_value(&text)) {
        Some(Err(cause)) => checker.error_if_reachable(&patch.field, format!("in the patch, {cause}")),
        Some(Ok(value)) if !value.is_object() && !value.is_null() => {
            checker.error_if_reachable(&patch.field, "expected the fields of a pod's spec, as YAML or JSON");
        }
        _ => {}
    }
}

pub(super) fn check_artifact_gc(checker: &mut Checker<'_>, gc: &At<'_>) {
    one_of(checker, &gc.get("strategy"), &["OnWorkflowCompletion", "OnWorkflowDeletion", "Never"]);
}
