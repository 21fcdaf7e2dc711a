//! `tests/cases`: small workflows for faults that were reported against Argo, and for what its users
//! rely on. Each states its right outcome on an `# expect:` line, which is model-labelled from the report
//! and from Argo's source.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use serde::Deserialize;

use crate::local::{Bench, can_mount, check_all, repository};

/// `within` is what a quiet machine needs at most.
const SLACK: u64 = 6;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Expected {
    phase: String,
    /// Phases, by display name.
    nodes: BTreeMap<String, String>,
    /// By `display name.output`.
    outputs: BTreeMap<String, String>,
    /// By `display name.input`.
    inputs: BTreeMap<String, String>,
    absent: Vec<String>,
    within: u64,
}

fn check(manifest: &str, arguments: &str) {
    let line = manifest.lines().find_map(|line| line.strip_prefix("# expect:")).unwrap();
    let expected: Expected = serde_json::from_str(line).unwrap();
    let bench = Bench::new();
    bench.write("workflow.yaml", manifest);
    let finished = bench.start(arguments).finish_within(Duration::from_secs(expected.within * SLACK));
    let workflow = finished.workflow();
    let outline = workflow.outline();

    assert_eq!(*workflow.phase(), expected.phase, "{outline:#?}");
    finished.exits(i32::from(expected.phase != "Succeeded"));
    for (name, phase) in &expected.nodes {
        let phases: Vec<_> =
            workflow.nodes().filter(|node| node["displayName"] == *name).map(|node| &node["phase"]).collect();
        assert!(phases.iter().any(|each| *each == phase), "{name} is not {phase}: {outline:#?}");
    }
    for (place, value) in &expected.outputs {
        let (node, output) = place.rsplit_once('.').unwrap();
        assert_eq!(workflow.output(node, output), value, "{place}");
    }
    for (place, value) in &expected.inputs {
        let (node, input) = place.rsplit_once('.').unwrap();
        let inputs = workflow.node(node)["inputs"]["parameters"].as_array().unwrap();
        assert_eq!(inputs.iter().find(|each| each["name"] == input).unwrap()["value"], *value, "{place}");
    }
    for node in workflow.nodes() {
        assert!(!expected.absent.iter().any(|name| node["displayName"] == *name), "{} ran", node["name"]);
        assert!(node["phase"] != "Pending" && node["phase"] != "Running", "left unfinished: {outline:#?}");
    }
}

fn check_cases(arguments: &str) {
    if !can_mount() {
        return;
    }
    let files = fs::read_dir(repository("crates/cli/tests/cases")).unwrap().map(Result::unwrap);
    let cases =
        files.map(|file| (file.file_name().into_string().unwrap(), fs::read_to_string(file.path()).unwrap()));
    check_all(cases.collect(), 4, |manifest| check(manifest, arguments));
}

#[test]
fn each_case_ends_as_it_expects() {
    check_cases("-o json");
}

#[test]
fn each_case_ends_as_it_expects_with_a_shard_for_every_pod() {
    check_cases("-o json --shard-size 1");
}
