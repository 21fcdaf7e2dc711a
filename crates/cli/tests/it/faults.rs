//! A run outlives Tiphys' own processes and its neighbours' bad manifests, and never ends before its pods.

use anyhow::Result;
use serde_json::Value;
use tiphys_loadtest::kubelet::{Lasts, Script};
use tiphys_loadtest::stack::{Mode, Server, Stack};
use tiphys_loadtest::tools;

use crate::rig::{
    argo, builder, fan_out, shards, wait_for_drain, wait_for_running_pods, wait_for_started_pods, workflow,
};

/// Once `started` pods have started in all, deals a fault and then ends the twelve that run.
fn end_wave(stack: &Stack, started: usize, fault: impl FnOnce()) -> Result<()> {
    wait_for_started_pods(stack, started)?;
    wait_for_running_pods(stack, 12)?;
    fault();
    let wave = stack.kubelet().pods();
    stack.kubelet().release(|_| true);
    stack.wait_until("they have ended", || {
        stack.kubelet().pods().iter().all(|pod| wave.iter().all(|old| old.name() != pod.name()))
    })
}

#[test]
fn a_multi_shard_run_survives_kill_9_of_a_worker_and_of_the_coordinator() -> Result<()> {
    let builder = builder().workers(2).shard_size(4).lease_seconds(3).script(|_| Script::hold());
    let Some(stack) = builder.start() else { return Ok(()) };
    let name = stack.submit(&fan_out("hardy", 48, "parallelism: 12"))?;

    // Its pods end while nobody watches them, and the other worker must find their results.
    end_wave(&stack, 12, || {
        stack.workers().iter().max_by_key(|worker| worker.pods_started()).expect("there are two").kill();
    })?;
    // There is no standby, so the next leader knows only what the database holds.
    end_wave(&stack, 24, || stack.coordinator(0).kill())?;
    stack.coordinator(0).restart()?;
    // Everything at once, while pods are being made.
    end_wave(&stack, 36, || stack.kubelet().set_script(|_| Script::default()))?;
    stack.wait_until("the last wave begins", || stack.checker().progress().pods_created > 36)?;
    stack.servers().for_each(Server::kill);
    stack.servers().try_for_each(Server::restart)?;

    assert_eq!(stack.wait_for_phase(&name, "Succeeded")?.status.progress, "48/48");
    assert!(shards(&stack)? > 2);
    let verdict = stack.check()?;
    assert_eq!((verdict.pods_ran, verdict.steps_ran), (48, 48));
    Ok(())
}

#[test]
fn a_terminated_run_stays_running_until_its_last_slow_pod_has_ended() -> Result<()> {
    let builder = builder().workers(2).shard_size(2).script(|pod| {
        let is_slow = pod.step().ends_with("(5:5)");
        Script { dying: if is_slow { Lasts::UntilTold } else { Lasts::NO_TIME }, ..Script::hold() }
    });
    let Some(stack) = tools::require("argo").and_then(|_| builder.start()) else { return Ok(()) };
    let name = stack.submit(&fan_out("slow", 8, "onExit: work"))?;
    wait_for_running_pods(&stack, 8)?;

    argo(&stack, "terminate slow")?;
    wait_for_running_pods(&stack, 1)?;
    wait_for_drain(&stack, &name, 1)?;
    stack.kubelet().release_all();

    assert_eq!(stack.wait_for_phase(&name, "Failed")?.status.message, "Stopped with strategy 'Terminate'");
    assert!(shards(&stack)? > 2);
    let verdict = stack.check()?;
    assert_eq!((verdict.pods_ran, verdict.leftovers.pod_finalizers), (8, 0));
    Ok(())
}

/// The rest of a spec, and what the message must name.
const INVALID: [(&str, &str); 5] = [
    ("\n  templates:\n  - {name: main, steps: [[{name: a, template: absent}]]}", "absent"),
    ("\n  templates:\n  - {name: main, dag: {tasks: [{name: a, template: work, depends: a}]}}", "cycle"),
    (
        "\n  templates:\n  - {name: main, container: {image: x, args: ['{{inputs.parameters.p}}']}}",
        "parameters.p",
    ),
    ("\n  templates:\n  - {name: main, plugin: {greeter: {}}}", "plugin templates"),
    ("\n  parallelism: [many]\n  templates:\n  - {name: main, container: {image: x}}", "parallelism"),
];

#[test]
fn an_unknown_field_is_refused_by_submit_and_passed_over_aloud_by_the_controller() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    let spec =
        "\n  paralelism: 2\n  templates:\n  - {name: main, container: {image: x, command: [x], newer: null}}";
    let manifest = workflow("stray", spec);
    let refusal = stack.tiphys(&["submit", &stack.file("stray.yaml", &manifest)?]).unwrap_err();
    assert!(format!("{refusal:#}").contains("spec.paralelism: unknown field"), "{refusal:#}");

    stack.submit(&manifest)?;
    stack.wait_for_phase("stray", "Succeeded")?;
    let message = r#"spec.paralelism: unknown field; did you mean "parallelism"?"#;
    let messages = |list: &Value, field: &str, wanted: &str| -> Vec<Value> {
        let matching = list.as_array().into_iter().flatten().filter(|it| it[field] == wanted);
        matching.map(|it| it["message"].clone()).collect()
    };
    let status = stack.api().get(&stack.workflow_path("stray"))?["status"].take();
    assert_eq!(messages(&status["conditions"], "type", "SpecWarning"), [message]);
    let events = stack.wait_for("the event", || {
        let all = stack.api().get(&format!("/api/v1/namespaces/{}/events", stack.namespace()))?;
        Ok(Some(messages(&all["items"], "reason", "WorkflowSpecWarning")).filter(|found| !found.is_empty()))
    })?;
    assert_eq!(events, [message]);

    let copy = stack.argo(Mode::Http1, &["resubmit", "stray", "-o", "name"])?;
    stack.wait_for_phase(copy.trim(), "Succeeded")?;
    stack.check().map(drop)
}

#[test]
fn an_invalid_manifest_is_failed_with_invalid_spec_while_others_run_on() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    stack.submit(&fan_out("before", 2, ""))?;
    wait_for_running_pods(&stack, 2)?;

    for (index, (spec, _)) in INVALID.iter().enumerate() {
        stack.submit(&workflow(&format!("invalid-{index}"), spec))?;
    }
    for (index, (_, cause)) in INVALID.iter().enumerate() {
        let message = stack.wait_for_phase(&format!("invalid-{index}"), "Failed")?.status.message;
        assert!(message.starts_with("invalid spec: ") && message.contains(cause), "{message}");
    }

    stack.submit(&fan_out("after", 1, ""))?;
    stack.kubelet().release_all();
    for name in ["before", "after"] {
        stack.wait_for_phase(name, "Succeeded")?;
    }
    assert_eq!(stack.check()?.pods_created, 3);
    Ok(())
}
