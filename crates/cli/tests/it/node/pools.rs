//! Pools in real containers.

use std::fs;

use anyhow::Result;
use serde_json::Value;
use tiphys_loadtest::s3::S3;
use tiphys_loadtest::tools;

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

    let log = stack.run(stack.tiphys_command()?, &["logs", &name, "--item", "2", "--raw"])?;
    assert_eq!(log.stdout, "this is two\n", "{}", log.stderr);
    stack.check().map(drop)
}

/// Each item has megabytes in a parameter and in an artifact, both ways.
const LARGE: &str = r#"
  templates:
  - name: main
    steps: [[{name: each, template: pair, withSequence: {count: '3'}, arguments: {parameters: [{name: x, value: '{{item}}'}]}}]]
  - name: pair
    inputs: {parameters: [{name: x}]}
    steps:
    - - {name: make, template: make, arguments: {parameters: [{name: x, value: '{{inputs.parameters.x}}'}]}}
    - - name: check
        template: check
        arguments:
          parameters: [{name: x, value: '{{inputs.parameters.x}}'}, {name: text, value: '{{steps.make.outputs.parameters.text}}'}]
          artifacts: [{name: file, from: '{{steps.make.outputs.artifacts.file}}'}]
  - name: make
    metadata: {annotations: {tiphys.io/pool: '1'}}
    inputs: {parameters: [{name: x}]}
    script: {image: 'busybox:local', command: [sh], source: 'seq {{inputs.parameters.x}} 300000 | tee /tmp/text >/tmp/file; echo made {{inputs.parameters.x}}'}
    outputs:
      parameters: [{name: text, valueFrom: {path: /tmp/text}}]
      artifacts: [{name: file, path: /tmp/file, archive: {none: {}}}]
  - name: check
    metadata: {annotations: {tiphys.io/pool: '1'}}
    inputs: {parameters: [{name: x}, {name: text}], artifacts: [{name: file, path: /tmp/in}]}
    script:
      image: busybox:local
      command: [sh, -e]
      source: |
        seq {{inputs.parameters.x}} 300000 | cmp - /tmp/in
        cmp - /tmp/in <<'END'
        {{inputs.parameters.text}}
        END"#;

#[test]
fn items_pass_megabytes_through_s3_and_parameters_and_archive_their_logs() -> Result<()> {
    let Some(address) = tools::real_node() else { return Ok(()) };
    let Some(stack) = builder().start_on_real_node() else { return Ok(()) };
    let s3 = S3::start(address)?;
    s3.serve_as_repository(&stack, true)?;
    let name = stack.submit(&workflow("large", LARGE))?;
    assert_eq!(stack.wait_for_phase(&name, "Succeeded")?.status.progress, "6/6");

    stack.kubectl(&["delete", "pods", "--all"])?;
    let log = stack.tiphys(&["logs", &name, "--step", "each", "--item", "1", "--grep", "made", "--raw"])?;
    assert_eq!(log, "made 1\n");
    stack.check().map(drop)
}
