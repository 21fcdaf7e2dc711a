//! What a workflow and a template can both have: retries, locks, metrics and settings for pods.

use super::Checker;
use super::values::literal;
use crate::diagnostic::quoted;
use crate::field::At;
use crate::{duration, yaml};

impl Checker<'_> {
    /// Those of a template, or of `templateDefaults`.
    pub(super) fn policies(&mut self, template: &At<'_>) {
        self.retry(&template.get("retryStrategy"));
        self.locks(&template.get("synchronization"));
        self.metrics(&template.get("metrics"));
        self.pod_resources(&template.get("podResources"));
        self.pod_spec_patch(&template.get("podSpecPatch"));
        self.integer(&template.get("parallelism"), 0);
        self.integer(&template.get("activeDeadlineSeconds"), 0);
        self.duration(&template.get("timeout"), duration::parse_go);
        self.duration(&template.get("pendingTimeout"), duration::parse_argo);
        if let Some(memoize) = template.find("memoize") {
            self.need(&memoize, &["key"]);
            self.leniently(|checker| checker.duration(&memoize.get("maxAge"), duration::parse_go));
            let cache = memoize.get("cache").get("configMap");
            if !cache.has("name") {
                self.flaw(&cache.field.key("name"), "is required");
            }
        }
    }

    pub(super) fn retry(&mut self, retry: &At<'_>) {
        self.one_of(&retry.get("retryPolicy"), &["Always", "OnFailure", "OnError", "OnTransientError"]);
        self.integer(&retry.get("limit"), i64::MIN);
        // These are read only after a failure.
        self.leniently(|checker| {
            checker.expression(&retry.get("expression"));
            let backoff = retry.get("backoff");
            checker.integer(&backoff.get("factor"), i64::MIN);
            for key in ["duration", "maxDuration", "cap"] {
                checker.duration(&backoff.get(key), duration::parse_argo);
            }
        });
    }

    pub(super) fn locks(&mut self, locks: &At<'_>) {
        for mutex in locks.get("mutexes").items() {
            self.need(&mutex, &["name"]);
        }
        for semaphore in locks.get("semaphores").items().filter(|semaphore| semaphore.value.is_object()) {
            self.at_most_one(&semaphore, &["configMapKeyRef", "database"]);
            self.need(&semaphore.get("configMapKeyRef"), &["name", "key"]);
            self.need(&semaphore.get("database"), &["key"]);
            if !semaphore.has("configMapKeyRef") && !semaphore.has("database") {
                self.flaw(&semaphore.field, "a semaphore needs configMapKeyRef or database");
            }
        }
    }

    pub(super) fn metrics(&mut self, metrics: &At<'_>) {
        const KINDS: [&str; 3] = ["counter", "gauge", "histogram"];
        for metric in metrics.get("prometheus").items().filter(|metric| metric.value.is_object()) {
            self.require(&metric, &["name", "help"]);
            self.metric_name(&metric.get("name"));
            self.leniently(|checker| checker.condition(&metric.get("when")));
            for label in metric.get("labels").items() {
                self.require(&label, &["key"]);
                self.metric_name(&label.get("key"));
            }
            for kind in KINDS {
                self.require(&metric.get(kind), &["value"]);
            }
            if !KINDS.iter().any(|kind| metric.has(kind)) {
                self.flaw(&metric.field, "a metric needs counter, gauge or histogram");
            }
            let gauge = metric.get("gauge");
            self.one_of(&gauge.get("operation"), &["Set", "Add", "Sub"]);
            if gauge.value["realtime"] == true && gauge.text("value").contains("resourcesDuration.") {
                self.error(&gauge.field.key("value"), "resourcesDuration cannot be used in a realtime gauge");
            }
        }
    }

    fn metric_name(&mut self, at: &At<'_>) {
        let valid = |name: &str| {
            !name.starts_with(|c: char| c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        if let Some(name) = literal(at).filter(|name| !valid(name)) {
            let rule = "use only letters, digits and _, and do not start with a digit";
            self.error(&at.field, format!("{} is not a valid name for Prometheus: {rule}", quoted(&name)));
        }
    }

    pub(super) fn pod_resources(&mut self, resources: &At<'_>) {
        if let Some(claims) = resources.find("claims") {
            self.error(&claims.field, "a pod's own resources cannot have claims");
        }
        for (name, amount) in resources.get("limits").entries().chain(resources.get("requests").entries()) {
            if name != "cpu" && name != "memory" && !name.starts_with("hugepages-") {
                self.error(&amount.field, "a pod's own resources can only be cpu, memory and hugepages-*");
            }
        }
    }

    pub(super) fn pod_spec_patch(&mut self, patch: &At<'_>) {
        match literal(patch).map(|text| yaml::parse_value(&text)) {
            Some(Err(cause)) => self.flaw(&patch.field, format!("in the patch, {cause}")),
            Some(Ok(value)) if !value.is_object() && !value.is_null() => {
                self.flaw(&patch.field, "expected the fields of a pod's spec, as YAML or JSON");
            }
            _ => {}
        }
    }

    pub(super) fn artifact_gc(&mut self, gc: &At<'_>) {
        self.one_of(&gc.get("strategy"), &["OnWorkflowCompletion", "OnWorkflowDeletion", "Never"]);
    }
}
