//! Pools in real containers.

use std::fs;

use anyhow::Result;
use serde_json::Value;

use crate::local::repository;
use crate::rig::{builder, node, workflow};

#[test]
fn the_pool_example_runs_in_four_pods() -> Result<()> {
    let Some(stack) = builder().start_on_real_node() else { return Ok(()) };
    let example = fs::read_to_string(repository("examples/pool.yaml"))?;
    let name = stack.submit(&example.replace("busybox:1.37", "busybox:local").replace("20000", "2000"))?;
    assert_eq!(stack.wait_for_phase(&name, "Succeeded")?.status.progress, "2000/2000");
    assert!(stack.check()?.pods_ran <= 4);
    Ok(())
}

/// As a user that is not root, on a file system that it cannot write, and with too little memory for one item.
const CONFINED: &str = r#"
  securityContext: {runAsNonRoot: true, runAsUser: 1000}
  volumes: [{name: tmp, emptyDir: {}}]
  templates:
  - name: main
    steps:
    - - {name: a, template: item, withItems: [one, hog, two, bad], arguments: {parameters: [{name: x, value: '{{item}}'}]}}
  - name: item
    metadata: {annotations: {tiphys.io/pool: '1'}}
    inputs: {parameters: [{name: x}]}
    script:
      image: busybox:local
      command: [sh]
      resources: {limits: {memory: 64Mi}}
      securityContext: {readOnlyRootFilesystem: true}
      volumeMounts: [{name: tmp, mountPath: /tmp}]
      source: |
        echo this is {{inputs.parameters.x}}
        case {{inputs.parameters.x}} in
          one) echo 1 >/tmp/out;;
          hog) exec tail /dev/zero;;
          bad) echo 'no such row' >/dev/termination-log; exit 2;;
        esac
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out, default: none}}]}"#;

#[test]
fn each_item_in_a_confined_pod_has_its_own_end_output_and_log() -> Result<()> {
    let Some(stack) = builder().start_on_real_node() else { return Ok(()) };
    let name = stack.submit(&workflow("confined", CONFINED))?;
    let ended = stack.wait_for_phase(&name, "Failed")?;
    let out = |name| anyhow::Ok(node(&ended, name)?.outputs["parameters"][0]["value"].clone());
    assert_eq!([out("a(0:one)")?, out("a(2:two)")?], [Value::from("1"), "none".into()]);
    assert!(node(&ended, "a(1:hog)")?.message.contains("137"), "{:?}", node(&ended, "a(1:hog)"));
    assert!(node(&ended, "a(3:bad)")?.message.contains("no such row"), "{:?}", node(&ended, "a(3:bad)"));

    assert_eq!(stack.tiphys(&["logs", &name, "--item", "2", "--raw"])?, "this is two\n");
    stack.check().map(drop)
}
