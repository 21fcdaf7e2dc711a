//! What Tiphys asks of the API server.

use std::time::Duration;

use metrics::{Unit, counter, describe_counter, describe_histogram, histogram};

use crate::{Error, Kind};

const REQUESTS: &str = "tiphys_kubernetes_requests_total";
const DURATION: &str = "tiphys_kubernetes_request_duration_seconds";
const WATCH_FAILURES: &str = "tiphys_kubernetes_watch_failures_total";
const ARGO_REQUESTS: &str = "argo_workflows_k8s_request_total";

pub fn register() {
    describe_counter!(REQUESTS, "Requests to the API server, by verb, resource and outcome.");
    describe_histogram!(DURATION, Unit::Seconds, "Time that the API server took to answer.");
    describe_counter!(WATCH_FAILURES, "Times that a watch or its list broke and had to be made again.");
    describe_counter!(ARGO_REQUESTS, "Answers of the API server, by resource, verb and HTTP status.");
    for resource in [Kind::Pod, Kind::Workflow].map(Kind::plural) {
        counter!(WATCH_FAILURES, "resource" => resource).increment(0);
        for verb in ["get", "list", "watch", "create", "patch", "delete"] {
            _ = histogram!(DURATION, "verb" => verb, "resource" => resource);
            for outcome in ["ok", "unavailable", "in_doubt"] {
                counter!(REQUESTS, "verb" => verb, "resource" => resource, "outcome" => outcome).increment(0);
            }
        }
    }
}

pub(crate) fn request(verb: &'static str, resource: &'static str, error: Option<&Error>, took: Duration) {
    let outcome = error.map_or("ok", Error::label);
    counter!(REQUESTS, "verb" => verb, "resource" => resource, "outcome" => outcome).increment(1);
    histogram!(DURATION, "verb" => verb, "resource" => resource).record(took);
}

pub(crate) fn answered(verb: &str, resource: &'static str, status: u16) {
    // Argo capitalizes its verbs.
    let verb = verb[..1].to_uppercase() + &verb[1..];
    counter!(ARGO_REQUESTS, "kind" => resource, "verb" => verb, "status_code" => status.to_string())
        .increment(1);
}

pub(crate) fn watch_failure(kind: Kind) {
    counter!(WATCH_FAILURES, "resource" => kind.plural()).increment(1);
}
