//! The API's metrics. A `route` label is a path of the route table, never a request's own.

use std::time::Duration;

use axum::http::StatusCode;
use metrics::{Unit, counter, describe_counter, describe_histogram, histogram};

const REQUESTS: &str = "tiphys_api_requests_total";
const DURATION: &str = "tiphys_api_request_duration_seconds";
const DISCONNECTS: &str = "tiphys_api_stalled_disconnects_total";

pub fn register() {
    describe_counter!(DISCONNECTS, "Clients that were disconnected because they had stopped reading.");
    counter!(DISCONNECTS).absolute(0);
    describe_counter!(REQUESTS, "Requests to the REST API, by route and HTTP status.");
    describe_histogram!(DURATION, Unit::Seconds, "Time until the REST API began its answer.");
    counter!(REQUESTS, "method" => "other", "route" => "other", "code" => "404").absolute(0);
    _ = histogram!(DURATION, "method" => "other", "route" => "other");
}

pub(crate) fn disconnected() {
    counter!(DISCONNECTS).increment(1);
}

pub(crate) fn answered(method: &'static str, route: &'static str, status: StatusCode, took: Duration) {
    counter!(REQUESTS, "method" => method, "route" => route, "code" => status.as_str().to_owned())
        .increment(1);
    histogram!(DURATION, "method" => method, "route" => route).record(took);
}
