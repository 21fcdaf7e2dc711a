//! `http` steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use serde_json::{Value, json};
use tiphys_model::exec;

use crate::harness::{Pod, Server};

fn pod(http: &Value) -> Pod {
    Pod::new(json!({"result": true, "step": {"http": http}}))
}

#[test]
fn the_request_is_as_written_and_the_body_is_the_result() {
    let echo = async |headers: HeaderMap, body: String| {
        format!("{:?} {:?} {body}", headers["plain"], headers["hidden"])
    };
    let server = Server::new(Router::new().route("/", post(echo)));
    let hidden = json!({"name": "hidden", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}});
    let headers = json!([{"name": "plain", "value": "1"}, hidden]);
    let http =
        json!({"url": server.url, "method": "POST", "headers": headers, "bodyFrom": {"bytes": "aGk="}});
    let ended = pod(&http).with(&exec::secret_variable("s", "k"), "2").step().succeeded();
    assert_eq!(ended.report.outputs.result.unwrap(), r#""1" "2" hi"#);
    pod(&http).step().assert_says(1, "the key k of the Secret s is missing");
}

#[test]
fn a_bad_status_fails_after_one_call_unless_a_condition_is_to_judge_it() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let server = Server::new(Router::new().route(
        "/",
        get(async move || {
            counter.fetch_add(1, Ordering::Relaxed);
            (StatusCode::SERVICE_UNAVAILABLE, [("x-the-reason", "busy"), ("set-cookie", "private")], "later")
        }),
    ));
    let ended = pod(&json!({"url": server.url})).step();
    ended.assert_says(1, "received non-2xx response code: 503");
    assert_eq!((ended.report.outputs.result.unwrap().as_str(), calls.load(Ordering::Relaxed)), ("later", 1));

    let condition = "response.statusCode == 503 && response.headers['X-The-Reason'][0] == 'busy'";
    let ended = pod(&json!({"url": server.url, "successCondition": condition})).step().succeeded();
    let vars = ended.report.exchange.unwrap().vars;
    assert_eq!(
        (&vars["response.statusCode"], &vars["response.headers"]["X-The-Reason"]),
        (&json!(503), &json!(["busy"]))
    );
    assert_eq!(vars["response.headers"].get("Set-Cookie"), None);
}

#[test]
fn a_timeout_fails_the_step_without_quoting_the_url() {
    let server = Server::new(Router::new().route("/", get(std::future::pending::<()>)));
    let ended = pod(&json!({"url": format!("{}/?key=private", server.url), "timeoutSeconds": 1})).step();
    ended.assert_says(1, "timed out");
    assert!(!ended.report.message.unwrap().contains("private"));
}
