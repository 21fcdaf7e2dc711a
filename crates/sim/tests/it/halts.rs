//! Stop, terminate, deadlines and timeouts.

use tiphys_model::{Halt, Phase, Wait};

use crate::{assert_ends, assert_phases, check, seconds};

const SLOW_TO_DIE: &str = "
    hooks: {exit: {<<sleep 20>>}}
    templates:
    - name: main
      steps:
      - [{name: a, withItems: [serve, serve; linger 25, pend], <<{{item}}>>}]
      - [{name: never, template: pod}]";

#[test]
fn a_terminated_workflow_stays_running_until_its_last_pod_has_ended() {
    check(SLOW_TO_DIE, |sim, run| {
        sim.pass(seconds(5));
        sim.halt(run, Halt::Terminate);
        sim.pass(seconds(20));
        assert_eq!(sim.phase(run), Phase::Running);
        assert_eq!(sim.summary(run).waits[&Wait::Draining].name, "wf[0].a(1:serve; linger 25)");
        assert_ends(
            sim,
            run,
            Phase::Failed,
            "a(0:serve)=Failed a(2:pend)=Failed never=absent wf.onExit=absent",
        );
        assert_eq!(sim.tree(run).message, "Stopped with strategy 'Terminate'");
    });
}

#[test]
fn a_stopped_workflow_drains_and_then_runs_its_exit_handler() {
    check(SLOW_TO_DIE, |sim, run| {
        sim.pass(seconds(5));
        sim.halt(run, Halt::Stop);
        sim.pass(seconds(20));
        assert_phases(sim, run, "wf.onExit=absent");
        assert_ends(sim, run, Phase::Failed, "wf.onExit=Succeeded");
        assert_eq!(sim.node(run, "a(0:serve)").message, "workflow shutdown with strategy:  Stop");
    });
}

#[test]
fn a_terminate_after_a_stop_kills_the_exit_handler() {
    check(SLOW_TO_DIE, |sim, run| {
        sim.pass(seconds(5));
        sim.halt(run, Halt::Stop);
        sim.pass(seconds(35));
        sim.halt(run, Halt::Terminate);
        assert_ends(sim, run, Phase::Failed, "wf.onExit=Failed");
    });
}

#[test]
fn a_stop_ends_a_suspended_workflow() {
    check(SLOW_TO_DIE, |sim, run| {
        sim.pass(seconds(5));
        sim.pause(run, true);
        sim.halt(run, Halt::Stop);
        assert_ends(sim, run, Phase::Failed, "wf.onExit=Succeeded");
    });
}

#[test]
fn the_deadline_kills_all_but_exit_handlers() {
    check(&SLOW_TO_DIE.replace("    hooks:", "    activeDeadlineSeconds: 10\n    hooks:"), |sim, run| {
        assert_ends(sim, run, Phase::Failed, "a(2:pend)=Failed wf.onExit=Succeeded");
        assert_eq!(sim.node(run, "a(2:pend)").message, "Step exceeded its deadline");
    });
}

#[test]
fn pods_that_ended_in_time_count_although_the_database_was_down_past_the_deadline() {
    let text = "
        activeDeadlineSeconds: 30
        templates:
        - {name: main, steps: [[{name: a, withItems: [0, 1], <<sleep 10>>}]]}";
    check(text, |sim, run| {
        sim.pass(seconds(5));
        sim.stop_database(seconds(120));
        assert_ends(sim, run, Phase::Succeeded, "a(0:0)=Succeeded a(1:1)=Succeeded");
    });
}

#[test]
fn a_pod_that_stays_pending_times_out_and_one_that_runs_does_not() {
    let text = r#"
        templates:
        - {name: main, steps: [[{name: a, template: impatient, withItems: [pend, sleep 60], arguments: {parameters: [{name: do, value: "{{item}}"}]}}]]}
        - name: impatient
          pendingTimeout: 10s
          inputs: {parameters: [{name: do}]}
          metadata: {annotations: {do: "{{inputs.parameters.do}}"}}
          container: {image: none}"#;
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Failed, "a(0:pend)=Failed");
        assert_eq!(sim.node(run, "a(0:pend)").message, "timeout");
        assert_eq!(sim.node(run, "a(1:sleep 60)").phase, Phase::Succeeded);
    });
}

#[test]
fn a_pod_on_an_unreachable_node_holds_the_barrier_until_it_is_abandoned() {
    let text = "
        templates:
        - {name: main, steps: [[{name: a, withItems: [vanish, serve], <<{{item}}>>}]]}";
    check(text, |sim, run| {
        sim.pass(seconds(5));
        sim.halt(run, Halt::Terminate);
        sim.pass(seconds(900));
        assert_eq!((sim.phase(run), sim.summary(run).waits[&Wait::Unreachable].count), (Phase::Running, 1));
        sim.halt(run, Halt::Abandon);
        assert_ends(sim, run, Phase::Failed, "a(0:vanish)=Failed");
        assert!(sim.node(run, "a(0:vanish)").message.starts_with("abandoned by terminate --force"));
    });
}

#[test]
fn a_stop_ends_a_suspended_workflow_whose_exit_handler_spans_shards() {
    let text = "
        onExit: tidy
        templates:
        - {name: main, steps: [[{name: a, <<serve>>}]]}
        - {name: tidy, steps: [[{name: b, template: pod, withItems: [0, 1]}]]}";
    check(text, |sim, run| {
        sim.pass(seconds(5));
        sim.pause(run, true);
        sim.halt(run, Halt::Stop);
        assert_ends(sim, run, Phase::Failed, "b(1:1)=Succeeded");
    });
}

#[test]
fn continue_on_does_not_forgive_a_kill_and_a_retry_runs_the_killed_step() {
    let killed = "name: slow, continueOn: {failed: true}, withItems: [0, 1], <<sleep 60>>";
    let bodies = [
        format!("steps: [[{{{killed}}}]]"),
        format!("steps: [[{{{killed}}}], [{{name: later, template: pod}}]]"),
        format!("dag: {{tasks: [{{{killed}}}]}}"),
    ];
    for (body, halt) in bodies.iter().flat_map(|body| [Halt::Stop, Halt::Terminate].map(|halt| (body, halt)))
    {
        check(&format!("\ntemplates:\n- {{name: main, {body}}}"), |sim, run| {
            sim.pass(seconds(5));
            sim.halt(run, halt);
            assert_ends(sim, run, Phase::Failed, "slow(1:1)=Failed");
            sim.retry(run, true, &[], &[]);
            assert_ends(sim, run, Phase::Succeeded, "slow(0:0)=Succeeded slow(1:1)=Succeeded");
        });
    }
    for body in &bodies {
        check(&format!("\nactiveDeadlineSeconds: 5\ntemplates:\n- {{name: main, {body}}}"), |sim, run| {
            assert_ends(sim, run, Phase::Failed, "slow(1:1)=Failed");
        });
    }
}

#[test]
fn a_run_whose_last_hook_is_killed_has_failed_and_a_retry_runs_only_the_hook() {
    let step = "{name: a, template: pod, withItems: [0, 1], hooks: {exit: {<<sleep 60; echo {{item}}>>}}}";
    for body in [format!("steps: [[{step}]]"), format!("dag: {{tasks: [{step}]}}")] {
        check(&format!("\ntemplates:\n- {{name: main, {body}}}"), |sim, run| {
            sim.pass(seconds(5));
            sim.halt(run, Halt::Terminate);
            assert_ends(sim, run, Phase::Failed, "a(1:1)=Succeeded a(1:1).onExit=Failed");
            sim.retry(run, true, &[], &[]);
            assert_ends(sim, run, Phase::Succeeded, "a(1:1).onExit=Succeeded");
            assert!(sim.ran(run)[4..].iter().all(|name| name.ends_with(".onExit")), "{:?}", sim.ran(run));
        });
    }
}
