//! The small records of a plan, each read from its cleaned JSON.

use std::time::Duration;

use serde_json::Value;
use tiphys_model::{Artifact, ConfigMapKey, Due, LabelSelector, Supplied, ValueFrom};

use crate::duration;
use crate::field::{list, scalar};
use crate::plan::{
    Backoff, Declared, LockKind, LockSpec, Loop, Memoize, Metric, MetricKind, Parameter, PodGc, Policy,
    RetryPolicy, RetryStrategy, WorkflowMetadata,
};
use crate::world::text_map;

pub(super) fn text(value: &Value) -> String {
    scalar(value).unwrap_or_default()
}

pub(super) fn declared(value: &Value) -> Declared {
    let parameter = |one: &Value| Parameter {
        name: text(&one["name"]),
        value: scalar(&one["value"]).map(Into::into),
        default: scalar(&one["default"]),
        value_from: one.get("valueFrom").map(value_from).map(Box::new),
        global_name: scalar(&one["globalName"]),
        choices: list(&one["enum"]).iter().filter_map(scalar).collect(),
        description: scalar(&one["description"]),
    };
    let artifact = |one: &Value| {
        let mut fields = one.as_object().cloned().unwrap_or_default();
        Artifact { name: text(&fields.remove("name").unwrap_or_default()), fields }
    };
    Declared {
        parameters: list(&value["parameters"]).iter().map(parameter).collect(),
        artifacts: list(&value["artifacts"]).iter().map(artifact).collect(),
    }
}

fn value_from(from: &Value) -> ValueFrom {
    ValueFrom {
        path: scalar(&from["path"]),
        json_path: scalar(&from["jsonPath"]),
        jq_filter: scalar(&from["jqFilter"]),
        parameter: scalar(&from["parameter"]),
        expression: scalar(&from["expression"]),
        default: scalar(&from["default"]),
        supplied: from.get("supplied").map(|_| Supplied {}),
        config_map_key_ref: from.get("configMapKeyRef").map(|source| ConfigMapKey {
            name: text(&source["name"]),
            key: text(&source["key"]),
            optional: source["optional"].as_bool(),
        }),
    }
}

pub(super) fn pod_gc(value: &Value) -> Option<PodGc> {
    /// Argo's default, which leaves log collectors a moment.
    const DEFAULT_DELAY: Duration = Duration::from_secs(5);
    let (due, only_succeeded) = match value["strategy"].as_str()? {
        "OnPodCompletion" => (Due::Now, false),
        "OnPodSuccess" => (Due::Now, true),
        "OnWorkflowCompletion" => (Due::OnCompletion, false),
        "OnWorkflowSuccess" => (Due::OnSuccess, false),
        _ => return None,
    };
    let delay = value["deleteDelayDuration"].as_str().and_then(|text| duration::parse_argo(text).ok());
    let selector = LabelSelector::from_json(&value["labelSelector"]);
    Some(PodGc { due, only_succeeded, selector, delay: delay.unwrap_or(DEFAULT_DELAY) })
}

pub(super) fn items(site: &Value) -> Option<Loop> {
    let sequence = |sequence: &Value| Loop::Sequence {
        count: scalar(&sequence["count"]),
        start: scalar(&sequence["start"]),
        end: scalar(&sequence["end"]),
        format: scalar(&sequence["format"]),
    };
    let written = site["withItems"].as_array().cloned().map(Loop::Items);
    written
        .or_else(|| scalar(&site["withParam"]).map(Loop::Param))
        .or_else(|| site.get("withSequence").map(sequence))
}

pub(super) fn limit(value: &Value) -> Option<u32> {
    value.as_u64().map(|limit| u32::try_from(limit).unwrap_or(u32::MAX))
}

pub(super) fn retry(value: &Value) -> RetryStrategy {
    RetryStrategy {
        limit: scalar(&value["limit"]),
        policy: match scalar(&value["retryPolicy"]) {
            Some(name) => RetryPolicy::named(&name).map_or(Policy::Tagged(name), Policy::Known),
            None if scalar(&value["expression"]).is_some() => Policy::Known(RetryPolicy::Always),
            None => Policy::Known(RetryPolicy::OnFailure),
        },
        expression: scalar(&value["expression"]),
        backoff: value.get("backoff").map(|backoff| Backoff {
            duration: scalar(&backoff["duration"]),
            factor: scalar(&backoff["factor"]),
            max_duration: scalar(&backoff["maxDuration"]),
            cap: scalar(&backoff["cap"]),
        }),
        avoid_hosts: value["affinity"].get("nodeAntiAffinity").is_some(),
    }
}

/// Semaphores come first, as in Argo, whose message names the first lock that is not free.
pub(super) fn locks(value: &Value) -> Vec<LockSpec> {
    let lock = |one: &Value, kind, name: &Value| LockSpec {
        kind,
        namespace: scalar(&one["namespace"]),
        name: text(name),
    };
    let semaphores = list(&value["semaphores"]).iter().map(|one| match one.get("configMapKeyRef") {
        Some(source) => lock(one, LockKind::ConfigMap { key: text(&source["key"]) }, &source["name"]),
        None => lock(one, LockKind::DatabaseSemaphore, &one["database"]["key"]),
    });
    let mutexes = list(&value["mutexes"]).iter().map(|one| {
        lock(
            one,
            if one["database"] == true { LockKind::DatabaseMutex } else { LockKind::Mutex },
            &one["name"],
        )
    });
    semaphores.chain(mutexes).collect()
}

pub(super) fn memoize(value: &Value) -> Memoize {
    Memoize {
        cache: text(&value["cache"]["configMap"]["name"]),
        key: text(&value["key"]),
        max_age: scalar(&value["maxAge"]),
    }
}

pub(super) fn metrics(value: &Value) -> Vec<Metric> {
    let metric = |one: &Value| {
        let (body, kind) = if let Some(gauge) = one.get("gauge") {
            let operation = scalar(&gauge["operation"]).unwrap_or_else(|| "Set".to_owned());
            (gauge, MetricKind::Gauge { realtime: gauge["realtime"] == true, operation })
        } else if let Some(histogram) = one.get("histogram") {
            let buckets = list(&histogram["buckets"]).iter().filter_map(Value::as_f64).collect();
            (histogram, MetricKind::Histogram { buckets })
        } else {
            (&one["counter"], MetricKind::Counter)
        };
        Metric {
            name: text(&one["name"]),
            help: text(&one["help"]),
            labels: list(&one["labels"])
                .iter()
                .map(|label| (text(&label["key"]), text(&label["value"])))
                .collect(),
            when: scalar(&one["when"]),
            value: text(&body["value"]),
            kind,
        }
    };
    list(&value["prometheus"]).iter().map(metric).collect()
}

pub(super) fn workflow_metadata(value: &Value) -> WorkflowMetadata {
    let computed = value["labelsFrom"].as_object().into_iter().flatten();
    WorkflowMetadata {
        labels: text_map(&value["labels"]).collect(),
        annotations: text_map(&value["annotations"]).collect(),
        labels_from: computed.map(|(label, from)| (label.clone(), text(&from["expression"]))).collect(),
    }
}

/// Reads a pool's size or its concurrency.
pub(crate) fn count(text: &str) -> Option<u32> {
    text.trim().parse().ok().filter(|count| *count > 0)
}

/// The number of items in a loop, if the manifest spells it out. `fill` puts in the workflow's parameters.
pub(crate) fn width(site: &Value, fill: impl Fn(&str) -> String) -> Option<u64> {
    if let Some(items) = site["withItems"].as_array() {
        return Some(items.len() as u64);
    }
    if let Some(text) = site["withParam"].as_str() {
        return serde_json::from_str::<Vec<serde::de::IgnoredAny>>(&fill(text))
            .ok()
            .map(|items| items.len() as u64);
    }
    let sequence = site.get("withSequence")?;
    let number = |value: &Value| fill(&scalar(value)?).parse::<i64>().ok();
    let Some(end) = sequence.get("end") else { return u64::try_from(number(&sequence["count"])?).ok() };
    let start = sequence.get("start").map_or(Some(0), number)?;
    Some(number(end)?.abs_diff(start).saturating_add(1))
}
