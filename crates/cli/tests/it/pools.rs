//! Pools with real executors and processes: under `tiphys run`, and on an API server with a scripted kubelet.

use std::collections::BTreeMap;

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::Value;
use tiphys_loadtest::browser::{Browser, ENTER};

use crate::local::{Bench, Workflow, can_mount, eventually, has_ended};
use crate::rig::{builder, why, workflow};

const POOL: &str = "metadata: {annotations: {tiphys.io/pool: '1'}}";

/// A loop over `items` that goes on whatever fails. `more` adds to the template, whose input is `x`, and `$n` in the script.
fn each(items: &str, script: &str, more: &str) -> String {
    format!(
        "
  templates:
  - name: main
    steps: [[{{name: a, template: item, withItems: {items}, arguments: {{parameters: [{{name: x, value: '{{{{item}}}}'}}]}}}}]]
  - name: item
    inputs: {{parameters: [{{name: x}}]}}
    script: {{image: 'busybox:local', command: [sh], source: 'n={{{{inputs.parameters.x}}}}; {script}'}}
    {more}"
    )
}

/// What a user can tell of each node, less its times and its host.
fn shown(workflow: &Workflow) -> BTreeMap<String, Vec<Value>> {
    let fields = ["type", "phase", "message", "inputs", "outputs", "children", "templateName"];
    workflow
        .nodes()
        .map(|node| (node["name"].to_string(), fields.map(|field| node[field].clone()).into()))
        .collect()
}

#[test]
fn items_end_as_their_pods_would_and_get_nothing_of_their_predecessors() {
    if !can_mount() {
        return;
    }
    let script = "case $n in \
        writes|again) echo $n >/tmp/out; echo $n >/tmp/other;; \
        silent) echo $n >/tmp/other;; \
        forgets) ;; \
        large) seq 30000 >/tmp/out; echo >/tmp/other;; \
        fails) echo $n >/tmp/out; exit 3;; \
        killed) kill -9 $$;; esac";
    let outputs = "outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out, default: none}}, \
        {name: other, valueFrom: {path: /tmp/other}}]}";
    let [pods, pooled] = [outputs.to_owned(), format!("{outputs}\n    {POOL}")].map(|more| {
        let spec = each("[writes, silent, again, forgets, large, fails, killed]", script, &more);
        Bench::with(&spec).run("-o json").exits(1).workflow()
    });
    assert_eq!(pooled.output("a(1:silent)", "out"), "none");
    assert_eq!(pooled.node("a(3:forgets)")["phase"], "Error");
    assert_eq!(pooled.output("a(4:large)", "out").as_str().unwrap().lines().count(), 30_000);
    assert_eq!(shown(&pooled), shown(&pods));
}

#[test]
fn a_failed_items_log_is_its_own() {
    let spec = each("[first, second, third]", "echo out of $n; echo err of $n >&2; [ $n != second ]", POOL);
    let summary = Bench::with(&spec).run("").exits(1).stdout;
    assert!(summary.contains("out of second") && summary.contains("err of second"), "{summary}");
    assert!(!summary.contains("of first") && !summary.contains("of third"), "{summary}");
}

#[test]
fn an_item_finds_no_process_and_no_temporary_file_of_the_one_before() {
    let script = "[ -z \"$(ls $TMPDIR)\" ] || exit 5; touch $TMPDIR/left; \
        for id in $(cat $BENCH/ids); do kill -0 $id && exit 6; done; \
        sleep 600 & echo $! >>$BENCH/ids; setsid sleep 600 & echo $! >>$BENCH/ids";
    let bench = Bench::with(&each("[1, 2, 3]", script, POOL));
    bench.write("ids", "");
    bench.run("").exits(0);
    assert_eq!(bench.lines("ids").len(), 6);
}

#[test]
fn a_deadline_ends_only_the_item_that_passes_it() {
    let spec = each("[0, 600, 0]", "sleep $n", &format!("activeDeadlineSeconds: 3\n    {POOL}"));
    let workflow = Bench::with(&spec).run("-o json").exits(1).workflow();
    let phases = ["a(0:0)", "a(1:600)", "a(2:0)"].map(|name| workflow.node(name)["phase"].clone());
    assert_eq!(phases, ["Succeeded", "Failed", "Succeeded"]);
    assert!(workflow.node("a(1:600)")["message"].to_string().contains("deadline"));
}

#[test]
fn items_that_run_at_once_pass_artifacts_and_results_through_a_dag_each() {
    if !can_mount() {
        return;
    }
    let bench = Bench::with(
        r#"
  archiveLogs: true
  templates:
  - name: main
    steps: [[{name: each, template: both, withSequence: {count: 30}, arguments: {parameters: [{name: x, value: '{{item}}'}]}}]]
  - name: both
    inputs: {parameters: [{name: x}]}
    dag:
      tasks:
      - {name: make, template: make, arguments: {parameters: [{name: x, value: '{{inputs.parameters.x}}'}]}}
      - name: use
        template: use
        depends: make
        arguments:
          parameters: [{name: said, value: '{{tasks.make.outputs.result}}'}]
          artifacts: [{name: file, from: '{{tasks.make.outputs.artifacts.file}}'}]
  - name: make
    metadata: {annotations: {tiphys.io/pool: '2', tiphys.io/pool-concurrency: '4'}}
    inputs: {parameters: [{name: x}]}
    script: {image: x, command: [sh], source: 'echo {{inputs.parameters.x}} | tee /tmp/{{pod.name}}'}
    outputs: {artifacts: [{name: file, path: '/tmp/{{pod.name}}'}]}
  - name: use
    metadata: {annotations: {tiphys.io/pool: '2'}}
    inputs: {parameters: [{name: said}], artifacts: [{name: file, path: /tmp/in}]}
    container: {image: x, command: [sh, -c, 'echo $(cat /tmp/in)=$0 >>$BENCH/seen', '{{inputs.parameters.said}}']}"#,
    );
    let workflow = bench.run("-o json").exits(0).workflow();
    let mut expected: Vec<_> = (0..30).map(|n| format!("{n}={n}")).collect();
    expected.sort();
    assert_eq!(bench.lines("seen"), expected);
    assert_eq!(workflow.pods().filter(|node| node["outputs"].to_string().contains("main-logs")).count(), 60);
}

#[test]
fn an_interrupt_ends_the_running_item_and_a_retry_runs_only_what_is_left() {
    let script =
        "echo $n >>$BENCH/ran; [ $n = 1 ] || [ -e $BENCH/go ] || { echo $$ >$BENCH/id; exec sleep 600; }";
    let bench = Bench::with(&each("[1, 2, 3]", script, POOL));
    let running = bench.start("--state state");
    eventually("the second item runs", || !bench.lines("id").is_empty());
    running.signal(Signal::SIGINT);
    assert_ne!(running.finish().code, Some(0));
    assert!(has_ended(&bench.lines("id")[0]));
    bench.write("go", "");
    bench.run("--state state --retry").exits(0);
    assert_eq!(bench.lines("ran"), ["1", "2", "2", "3"]);
}

#[test]
fn what_a_pool_cannot_run_is_refused_by_name() {
    let varies = "podSpecPatch: '{\"priority\": {{inputs.parameters.x}}}'";
    let shares = "outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out}}]}";
    for (annotations, more, cause) in [
        ("tiphys.io/pool: many", "", "expected a number from 1 to 5000"),
        ("tiphys.io/pool-concurrency: '2'", "", "needs tiphys.io/pool"),
        ("tiphys.io/pool: '2'", "daemon: true", "a daemon cannot be pooled"),
        ("tiphys.io/pool: '2'", varies, "inputs.parameters.x would vary"),
        ("tiphys.io/pool: '2'", "retryStrategy: {affinity: {nodeAntiAffinity: {}}}", "nodeAntiAffinity"),
        ("tiphys.io/pool: '2', tiphys.io/pool-concurrency: '2'", shares, "would share this path"),
    ] {
        let bench = Bench::with(&each(
            "[1]",
            "true",
            &format!("metadata: {{annotations: {{{annotations}}}}}\n    {more}"),
        ));
        let refused = bench.run("");
        assert!(refused.code != Some(0) && refused.stderr.contains(cause), "{refused:?}");
    }
}

#[test]
fn a_killed_pod_fails_only_its_running_item_whatever_else_dies() -> Result<()> {
    let Some(stack) = builder().pools().workers(2).shard_size(20).lease_seconds(3).start() else {
        return Ok(());
    };
    let (ledger, gate) = (stack.file("ledger", "")?, stack.file("gate", "")?);
    let spec = format!(
        "
  templates:
  - name: main
    steps: [[{{name: a, template: item, withSequence: {{count: 100}}, arguments: {{parameters: [{{name: x, value: '{{{{item}}}}'}}]}}}}]]
  - name: item
    {POOL}
    inputs: {{parameters: [{{name: x}}]}}
    container:
      image: none
      command: [sh, -c, 'echo $0 >>{ledger}; while [ $0 = 50 -a -e {gate} ]; do sleep 0.1; done', '{{{{inputs.parameters.x}}}}']"
    );
    let name = stack.submit(&workflow("hardy", &spec))?;
    let ran =
        || std::fs::read_to_string(&ledger).unwrap_or_default().lines().map(String::from).collect::<Vec<_>>();
    stack.wait_until("item 50 runs", || ran().contains(&"50".into()))?;
    why(&stack, &name, "Running")?;
    let shown = stack.tiphys(&["get", &name])?;
    assert!(shown.contains("Pool     item: 1 of 1 pod running"), "{shown}");

    stack.servers().for_each(|server| server.kill());
    stack.kubelet().release(|_| true);
    stack.wait_until("the pod has ended", || stack.kubelet().running() == 0)?;
    std::fs::remove_file(&gate)?;
    stack.servers().try_for_each(|server| server.restart())?;
    assert_eq!(stack.wait_for_phase(&name, "Failed")?.status.progress, "99/100");

    stack.tiphys(&["retry", &name])?;
    stack.wait_for_workflow(&name, "has succeeded", |it| it.status.phase == "Succeeded")?;
    let mut ran: Vec<u32> = ran().iter().map(|line| line.parse()).collect::<Result<_, _>>()?;
    ran.sort();
    assert_eq!(ran, Vec::from_iter((0..=50).chain(50..100)));
    assert_eq!(stack.check()?.pods_ran, 3);
    assert_eq!(
        stack.sql("SELECT (SELECT count(*) FROM pool_items) + (SELECT count(*) FROM pool_pods)")?,
        "0"
    );
    Ok(())
}

#[test]
fn simulated_pods_speak_the_protocol_and_the_page_and_the_metrics_show_their_pool() -> Result<()> {
    let Some(stack) = builder().simulated_pools().start() else { return Ok(()) };
    let spec = "
  templates:
  - {name: main, steps: [[{name: a, template: item, withSequence: {count: 5}}]]}
  - name: item
    metadata: {annotations: {tiphys.io/pool: '2'}}
    container: {image: none, command: [sleep, '3600']}";
    stack.submit(&workflow("slow", spec))?;
    stack.wait_for("the metrics show the pool", || {
        let metrics = stack.coordinator(0).metrics()?;
        let shown = [
            metrics.sum("tiphys_pool_pods", &[("phase", "Running")]),
            metrics.sum("tiphys_pool_backlog", &[]),
        ];
        Ok((shown == [Some(2.0), Some(3.0)]).then_some(()))
    })?;
    if let Some(browser) = Browser::start() {
        browser.open(&format!("{}/#/?namespace={}", stack.api_url()?, stack.namespace()));
        browser.sees("h1", "Sign in");
        browser.press(&format!("{}{ENTER}", stack.token()?));
        browser.sees("#workflows", "slow");
        browser.tab_to("slow");
        browser.press(ENTER);
        browser.sees("#totals", "Pool item: 2 of 2 pods running");
        browser.tab_to("Limit");
        browser.press(&format!("{ENTER}item"));
        browser.tab_to("Pods of its pool");
        browser.screenshot("limits");
        browser.press(&format!("3{ENTER}"));
        browser.sees("#totals", "Pool item: 3 of 3 pods running, 0 pending. 0 items ended, 2 to start.");
    }

    stack.submit(&workflow("quick", &spec.replace("3600", "0.01").replace("count: 5", "count: 50")))?;
    stack.wait_for_phase("quick", "Succeeded")?;
    let tally = stack.kubelet().take_tally();
    assert_eq!((tally.items, tally.busy.as_millis()), (50, 500));
    stack.check().map(drop)
}
