//! `podGC`: which finished pods are deleted, and when.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use tiphys_lang::duration;
use tiphys_model::Due;

/// Argo's default, which leaves log collectors a moment.
const DEFAULT_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct PodGc {
    due: Due,
    only_succeeded: bool,
    selector: Value,
    pub delay: Duration,
}

impl PodGc {
    pub fn read(spec: &Value) -> Option<Self> {
        let (due, only_succeeded) = match spec["strategy"].as_str()? {
            "OnPodCompletion" => (Due::Now, false),
            "OnPodSuccess" => (Due::Now, true),
            "OnWorkflowCompletion" => (Due::OnCompletion, false),
            "OnWorkflowSuccess" => (Due::OnSuccess, false),
            _ => return None,
        };
        let delay = spec["deleteDelayDuration"].as_str().and_then(|text| duration::parse_argo(text).ok());
        let selector = spec["labelSelector"].clone();
        Some(Self { due, only_succeeded, selector, delay: delay.unwrap_or(DEFAULT_DELAY) })
    }

    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        selects(&self.selector, labels)
    }

    /// For a pod that it selects.
    pub fn due(&self, succeeded: bool) -> Option<Due> {
        (succeeded || !self.only_succeeded).then_some(self.due)
    }
}

fn selects(selector: &Value, labels: &BTreeMap<String, String>) -> bool {
    let label = |key: &str| labels.get(key).map(String::as_str);
    let mut equalities = selector["matchLabels"].as_object().into_iter().flatten();
    let mut expressions = selector["matchExpressions"].as_array().into_iter().flatten();
    equalities.all(|(key, value)| label(key) == value.as_str())
        && expressions.all(|expression| {
            let value = expression["key"].as_str().and_then(label);
            let listed = expression["values"].as_array().into_iter().flatten().any(|v| v.as_str() == value);
            match expression["operator"].as_str() {
                Some("In") => listed,
                Some("NotIn") => !listed,
                Some("Exists") => value.is_some(),
                Some("DoesNotExist") => value.is_none(),
                _ => false,
            }
        })
}
