use std::fs;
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
fn the_table_keeps_its_runs_and_prints_and_draws_them_again() {
    if !installed() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (results, plot) = (folder.path().join("results.json"), folder.path().join("plot.svg"));
    let table = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_loadtest"));
        let output = command.args(["table", "--runs=1", "--results"]).arg(&results).args(arguments).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let printed = table(&["--only=floor --shape chain"]);
    assert!(
        printed.contains("| Chain | 200 | The floor | 1 |") && printed.contains("not measured"),
        "{printed}"
    );
    assert_eq!(table(&["--only=floor --shape chain"]), printed);

    // The same figures, as if of a trial that the plot shows.
    let kept = fs::read_to_string(&results).unwrap();
    let fan_out = "job --shape flat --pods 2000 --parallelism 5000";
    let kept = kept.replace("floor --shape chain --pods 200", fan_out).replace("loadtest", "controller");
    fs::write(&results, kept).unwrap();
    table(&["--only=nothing", "--plot", plot.to_str().unwrap()]);
    assert_eq!(fs::read_to_string(plot).unwrap().matches("Job controller").count(), 2);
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
