//! Our own examples, and those of Argo's that can run as local processes.
//!
//! Argo's are not in the repository: they are read from `../shared/argo`, with a model-labelled table
//! of their outcomes. Those that take half a minute or more run only if `TIPHYS_SLOW_TESTS` is set.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use tiphys_loadtest::tools;

use crate::local::{Bench, Finished, TIPHYS, can_mount, check_all, repository};

/// One line of the table, by column.
type Example = BTreeMap<String, String>;

/// Other people's manifests get loopback and no more.
fn isolated() -> Command {
    let mut command = Command::new("unshare");
    command.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
    command
}

fn check(folder: &Path, example: &Example, python: &Path) {
    let bench = Bench::new();
    fs::create_dir(bench.path("bin")).unwrap();
    std::os::unix::fs::symlink(python, bench.path("bin/python")).unwrap();
    let path = format!("{}:{}", bench.path("bin").display(), env::var("PATH").unwrap());
    let needs = example["needs"].split(',').filter(|file| *file != "-");
    let files = needs.chain([example["file"].as_str()]).map(|file| folder.join(file));
    let finished =
        bench.spawn(isolated().args([TIPHYS, "run", "-o", "json"]).args(files).env("PATH", path)).finish();

    let workflow = finished.workflow();
    let outline = workflow.outline();
    if example["expected"] == "random" {
        assert!(workflow.phase() == "Succeeded" || workflow.phase() == "Failed", "{outline:#?}");
    } else {
        assert_eq!(*workflow.phase(), example["expected"], "{outline:#?}");
    }
    if let Ok(pods) = example["pods"].parse::<usize>() {
        assert_eq!(workflow.pods().count(), pods, "{outline:#?}");
    }
    let unfinished = |state: &&String| state.starts_with("Pending") || state.starts_with("Running");
    assert_eq!(outline.values().find(unfinished), None, "{outline:#?}");
}

#[test]
fn argos_examples_end_as_the_table_says() {
    let folder = repository("../shared/argo");
    let Ok(table) = fs::read_to_string(folder.join("examples.tsv")) else {
        return tools::skip("Argo's examples are not in ../shared/argo");
    };
    let Some(python) = tools::require("python3") else { return };
    if !isolated().arg("true").status().is_ok_and(|status| status.success()) {
        return tools::skip("`unshare --net` and `ip` cannot make a network namespace");
    }
    if !can_mount() {
        return;
    }
    let mut rows = table.lines().map(|line| line.split('\t').map(String::from));
    let columns: Vec<_> = rows.next().unwrap().collect();
    let with_slow = env::var_os("TIPHYS_SLOW_TESTS").is_some();
    let is_slow = |example: &Example| example["features"].split(',').any(|feature| feature == "slow");
    let examples = rows
        .map(|row| columns.iter().cloned().zip(row).collect::<Example>())
        .filter(|example| example["local"] == "yes" && (with_slow || !is_slow(example)))
        .map(|example| (example["file"].clone(), example));
    check_all(examples.collect(), 6, |example| check(&folder.join("examples"), example, &python));
}

fn ours(bench: &Bench, example: &str, arguments: &str) -> Finished {
    fs::copy(repository("examples").join(example), bench.path("workflow.yaml")).unwrap();
    bench.run(arguments)
}

#[test]
fn the_loops_run_as_many_pods_as_they_are_asked_to() {
    for (example, arguments, pods) in [
        ("fan-out.yaml", "-p count=30 --shard-size 10", "31 pods in"),
        ("pool.yaml", "-p count=600", "600 items in"),
        ("flat-150k.yaml", "--runtime simulated -p count=1500", "1,500 pods in"),
        ("nested-150k.yaml", "--runtime simulated -p regions=3 -p sites=4", "720 pods in"),
    ] {
        let summary = ours(&Bench::new(), example, arguments).exits(0).stdout;
        assert!(summary.contains(pods), "{example}: {summary}");
    }
}

#[test]
fn map_reduce_sums_the_squares() {
    let summary = ours(&Bench::new(), "map-reduce.yaml", "").exits(0).stdout;
    assert!(summary.contains("Output sum = 55"), "{summary}");
}

#[test]
fn the_retry_example_groups_its_failures_and_then_succeeds() {
    let bench = Bench::new();
    let summary = ours(&bench, "retry.yaml", "--state state").exits(1).stdout;
    assert!(summary.contains("and 9 like it") && summary.contains("0 has no checksum"), "{summary}");
    bench.run("--state state --retry -p strict=false").exits(0);
}
