//! Tasks and reports that are too large for the pod.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, put};
use serde_json::json;
use tiphys_model::exec::{self, Report};

use crate::harness::{Pod, Server};

fn linked(pod: Pod, server: &Server) -> Pod {
    pod.with(exec::LINK_VAR, json!({"url": server.url, "token": "the-token"}))
}

#[test]
fn a_large_task_is_fetched_and_a_large_result_arrives_through_an_outage() {
    let uploads = Arc::new(Mutex::new(Vec::new()));
    let seen = uploads.clone();
    let receive = async move |headers: HeaderMap, body: Bytes| {
        assert_eq!(headers["authorization"], "Bearer the-token");
        let mut seen = seen.lock().unwrap();
        seen.push(body);
        if seen.len() < 3 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NO_CONTENT }
    };
    let task = json!({"messageLimit": 2048, "result": true, "script": "seq -s, 150000"}).to_string();
    let server =
        Server::new(Router::new().route(exec::TASK_ROUTE, get(task)).route(exec::REPORT_ROUTE, put(receive)));

    let ended = linked(Pod::without_task(), &server).run(&["sh"]).succeeded();
    assert_eq!(ended.report, Report { uploaded: true, ..Report::default() });
    let uploads = uploads.lock().unwrap();
    let report: Report = serde_json::from_slice(&uploads[2]).unwrap();
    assert!(
        report.outputs.result.unwrap().split(',').map(|item| item.parse::<u32>().unwrap()).eq(1..=150_000)
    );
}

#[test]
fn a_result_that_cannot_arrive_is_an_error() {
    let server = Server::new(Router::new().route(exec::REPORT_ROUTE, put(StatusCode::UNAUTHORIZED)));
    let pod = || Pod::new(json!({"result": true}));
    let refused = linked(pod(), &server).shell("seq 5000");
    refused.assert_says(64, "401");
    assert!(!refused.report.uploaded && refused.report.outputs.is_empty());
    pod().shell("seq 5000").assert_says(64, "too large for a termination message");
    Pod::without_task().init().assert_says(64, "too large for its pod");
}

#[test]
fn a_local_runtime_can_take_any_result_without_an_api() {
    let pod = Pod::new(json!({"result": true})).with(exec::MESSAGE_LIMIT_VAR, exec::MAX_PARCEL_BYTES);
    assert_eq!(pod.shell("seq 5000").succeeded().report.outputs.result.unwrap().lines().count(), 5000);
}

#[test]
fn the_last_progress_is_reported_and_cannot_fail_the_step() {
    let last = Arc::new(Mutex::new(String::new()));
    let seen = last.clone();
    let refuse = async move |body: String| {
        *seen.lock().unwrap() = body;
        StatusCode::SERVICE_UNAVAILABLE
    };
    let server = Server::new(Router::new().route(exec::PROGRESS_ROUTE, put(refuse)));
    let script = "echo 1/10 >> $ARGO_PROGRESS_FILE; echo 7/10 >> $ARGO_PROGRESS_FILE";
    linked(Pod::new(json!({"progress": true})), &server).shell(script).succeeded();
    assert_eq!(*last.lock().unwrap(), "7/10");
    Pod::new(json!({"progress": true})).shell(script).succeeded();
}
