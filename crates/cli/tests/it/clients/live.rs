//! Living with a long run: changing its limits and its code, and listing its items.

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::browser::{Browser, ENTER};
use tiphys_loadtest::kubelet::Script;

use crate::rig::{builder, fan_out, wait_for_running_pods, why, workflow};

#[test]
fn set_raises_parallelism_for_good_and_a_deadline_of_zero_ends_the_run() -> Result<()> {
    let Some(stack) = builder().shard_size(4).script(|_| Script::hold()).start() else { return Ok(()) };
    stack.submit(&fan_out("live", 30, "parallelism: 3"))?;
    wait_for_running_pods(&stack, 3)?;
    stack.tiphys(&["set", "live", "--parallelism", "10"])?;
    wait_for_running_pods(&stack, 10)?;
    assert!(why(&stack, "live", "Parallelism")?.contains("10"));

    stack.tiphys(&["set", "live", "--template", "main", "--parallelism", "4"])?;
    let refusal = stack.tiphys(&["set", "live", "--template", "work", "--pool", "4"]).unwrap_err();
    assert!(format!("{refusal:#}").contains(r#"no pooled template called "work""#), "{refusal:#}");
    why(&stack, "live", "TemplateParallelism")?;
    stack.coordinator(0).restart()?;
    stack.worker(0).restart()?;
    stack.kubelet().release(|_| true);
    stack.wait_until("the next four run", || {
        stack.checker().progress().pods_ended == 10 && stack.kubelet().running() == 4
    })?;

    stack.api().patch(&stack.workflow_path("live"), &json!({"spec": {"activeDeadlineSeconds": 0}}))?;
    stack.wait_for_phase("live", "Failed")?;
    assert_eq!(stack.check()?.pods_ran, 14);
    Ok(())
}

#[test]
fn a_retry_says_that_a_template_has_changed_and_reads_it_when_asked() -> Result<()> {
    let builder = builder().script(|pod| Script::exit((pod.spec.containers[0].command == ["old"]).into()));
    let Some(stack) = builder.start() else { return Ok(()) };
    let templates =
        |word: &str| json!([{"name": "main", "container": {"image": "busybox", "command": [word]}}]);
    let object = |kind: &str, spec| json!({"apiVersion": "argoproj.io/v1alpha1", "kind": kind, "metadata": {"name": "fixed"}, "spec": spec});
    stack.create(object("WorkflowTemplate", json!({"entrypoint": "main", "templates": templates("old")})))?;
    stack.create(object("Workflow", json!({"workflowTemplateRef": {"name": "fixed"}})))?;
    stack.wait_for_phase("fixed", "Failed")?;
    let path = stack.workflow_path("fixed").replace("/workflows/", "/workflowtemplates/");
    stack.api().patch(&path, &json!({"spec": {"templates": templates("new")}}))?;

    assert!(stack.tiphys(&["retry", "fixed", "-o", "json"])?.contains("WorkflowTemplate/fixed"));
    stack.wait_for_phase("fixed", "Failed")?;
    stack.tiphys(&["retry", "fixed", "--refresh-templates"])?;
    stack.wait_for_phase("fixed", "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 3);

    let Some(browser) = Browser::start() else { return Ok(()) };
    stack.api().patch(&path, &json!({"spec": {"templates": templates("old")}}))?;
    stack.tiphys(&[
        "retry",
        "fixed",
        "--refresh-templates",
        "--restart-successful",
        "--selector",
        "name=fixed",
    ])?;
    stack.wait_for_phase("fixed", "Failed")?;
    stack.api().patch(&path, &json!({"spec": {"templates": templates("new")}}))?;
    browser.open(&format!("{}/#/?namespace={}", stack.api_url()?, stack.namespace()));
    browser.sees("h1", "Sign in");
    browser.press(&format!("{}{ENTER}", stack.token()?));
    for control in ["fixed", "Retry"] {
        browser.tab_to(control);
        browser.press(ENTER);
    }
    browser.sees("#confirm", "Use what has changed in WorkflowTemplate/fixed");
    browser.click("#confirm [type=checkbox]");
    browser.click("#confirm [data-tone]");
    browser.sees("#phase", "Succeeded");
    Ok(())
}

#[test]
fn items_gives_one_row_an_item_however_often_it_was_tried() -> Result<()> {
    let builder =
        builder().shard_size(300).script(|pod| Script::exit(3 * i32::from(pod.step().contains("(7:7)"))));
    let Some(stack) = builder.start() else { return Ok(()) };
    // More than a page, of which few make a pod.
    let spec = "
  templates:
  - name: main
    steps:
    - - {name: each, template: tried, withSequence: {count: 1200}, when: '{{item}} < 10',
         arguments: {parameters: [{name: x, value: '={{item}}'}]}}
  - name: tried
    inputs: {parameters: [{name: x}]}
    retryStrategy: {limit: 2}
    container: {image: busybox, command: ['true']}";
    stack.wait_for_phase(&stack.submit(&workflow("rows", spec))?, "Failed")?;

    let all = stack.tiphys(&["items", "rows", "--step", "each"])?;
    let rows = all.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    assert!(rows.iter().map(|row| row["index"].as_u64()).eq((0..1200).map(Some)));
    assert_eq!((&rows[3]["attempts"], &rows[3]["inputs"]), (&json!(1), &json!({"x": "=3"})));
    assert_eq!((&rows[11]["attempts"], &rows[11]["phase"]), (&json!(0), &json!("Skipped")));

    let failed = stack.tiphys(&["items", "rows", "--step", "each", "--phase", "Failed", "-o", "csv"])?;
    let [_header, row] = failed.lines().collect::<Vec<_>>()[..] else { panic!("{failed}") };
    assert!(row.starts_with("7,each(7:7),") && row.ends_with(r#",3,3,"{""x"":""=7""}",{},"#), "{row}");
    stack.check().map(drop)
}
