//! `archiveLogs`.

use axum::Router;
use axum::routing::get;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::artifacts::with;
use crate::harness::{Pod, Server, eventually, read};

fn pod(task: &Value) -> Pod {
    Pod::new(with(json!({"logs": {"name": "main-logs", "s3": {"key": "p/main.log"}}}), task))
}

#[test]
fn logs_are_archived_when_the_command_fails_too() {
    let pod = pod(&json!({}));
    let ended = pod.shell("echo out; echo err >&2; exit 1");
    assert_eq!((ended.code, ended.report.outputs.artifacts[0].name.as_str()), (1, "main-logs"));
    let logs = read(pod.path("store/p/main.log"));
    assert!(logs == "out\nerr\n" || logs == "err\nout\n", "{logs}");
}

#[test]
fn sigterm_stores_the_log_so_far_and_the_end_stores_it_all() {
    let pod = pod(&json!({}));
    pod.init().succeeded();
    let running =
        pod.start_shell("main", "trap '' TERM; echo first; until [ -e go ]; do sleep 0.05; done; echo last");
    let holds = |file: &str| std::fs::read_to_string(pod.path(file)).is_ok_and(|log| log == "first\n");
    eventually(|| holds("pod/main.log"));
    kill(Pid::from_raw(running.child.id().cast_signed()), Signal::SIGTERM).unwrap();
    eventually(|| holds("store/p/main.log"));

    std::fs::write(pod.path("go"), "").unwrap();
    assert_eq!(running.wait().report.outputs.artifacts.len(), 1);
    assert_eq!(read(pod.path("store/p/main.log")), "first\nlast\n");
}

#[test]
fn a_step_that_the_executor_performs_archives_its_log_whether_or_not_it_fails() {
    let server = Server::new(Router::new().route("/", get("body")));
    let http = json!({"http": {"url": format!("{}/?token=secret", server.url)}});
    let data = json!({"data": {"source": {"artifactPaths": {"s3": {"key": "mistyped"}}}}});
    for (step, code, log) in [
        (http, 0, format!("GET {}: 200 OK\n", server.url)),
        (data, 1, "artifactPaths: s3://local/mistyped: it does not exist\n".into()),
    ] {
        let pod = pod(&json!({"step": step}));
        let ended = pod.step();
        assert_eq!((ended.code, ended.report.outputs.artifacts[0].name.as_str()), (code, "main-logs"));
        assert_eq!(read(pod.path("store/p/main.log")), log);
    }
}
