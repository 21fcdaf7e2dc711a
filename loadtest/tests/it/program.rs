use std::process::Command;

use tiphys_loadtest::tools;

/// The exit code, and all that was printed.
fn loadtest(arguments: &str) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_loadtest")).args(arguments.split(' ')).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn installed() -> bool {
    ["etcd", "kube-apiserver", "initdb"].into_iter().all(|program| tools::require(program).is_some())
}

#[test]
fn the_floor_passes_with_three_writes_a_pod() {
    if !installed() {
        return;
    }
    let (code, text) = loadtest("--contender floor --pods 40 --pod-time 1 --outage-at 0 --outage-seconds 0");
    assert_eq!(code, Some(0), "{text}");
    for expected in ["40 ran for 40 steps", "(120 of pods, 2 of Workflows", "kill -9 of PostgreSQL", "PASSED"]
    {
        assert!(text.contains(expected), "{expected}:\n{text}");
    }
}

#[test]
fn the_floor_drains_a_run_that_is_terminated() {
    if !installed() {
        return;
    }
    let (code, text) = loadtest("--contender floor --pods 20 --terminate-at 20");
    assert_eq!(code, Some(0), "{text}");
    assert!(text.contains("1 Failed") && text.contains("with 20 live pods"), "{text}");
}

#[test]
fn the_job_controller_runs_each_index_once() {
    if !installed() || tools::require("kube-controller-manager").is_none() {
        return;
    }
    let (code, text) = loadtest("--contender job --pods 20");
    assert_eq!(code, Some(0), "{text}");
    assert!(text.contains("20 ran for 20 steps"), "{text}");
}

#[test]
fn a_broken_promise_exits_1() {
    if !installed() {
        return;
    }
    let (code, text) = loadtest("--contender floor --pods 3 --flaw run-twice");
    assert_eq!(code, Some(1), "{text}");
    assert!(text.contains("P2 Once: BROKEN (1)"), "{text}");
}

#[test]
fn bad_usage_exits_2() {
    for arguments in
        ["--pods 0", "--outage-at 100", "--outage-seconds 5", "--flaw run-twice", "--shape round"]
    {
        assert_eq!(loadtest(arguments).0, Some(2), "{arguments}");
    }
}
