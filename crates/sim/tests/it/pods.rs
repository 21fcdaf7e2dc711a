//! Pods that others add to, turn away or outlast.

use tiphys_model::{Halt, Phase};
use tiphys_sim::{Options, Sim};

use crate::{assert_ends, check, script, seconds, spec};

const OUTLIVED: &str = "
    templates:
    - name: main
      steps:
      - [{name: good, <<proxy; linger 9; sleep 2; echo 7>>}]
      - [{name: bad, <<proxy; exit {{steps.good.outputs.result}}>>}]";

#[test]
fn an_injected_container_is_stopped_and_changes_no_result_whatever_the_faults() {
    for seed in 0..30 {
        let mut sim = Sim::new(Options { seed, chaos: seconds(seed * 4), ..Options::default() });
        let run = sim.submit(&spec(OUTLIVED));
        assert_ends(&mut sim, run, Phase::Failed, "good=Succeeded bad=Failed");
        assert_eq!(script(&sim, run, "bad"), "proxy; exit 7");
        assert_eq!(sim.node(run, "bad").message, "main: Error (exit code 7)");
        sim.settle();
    }
}

#[test]
fn a_step_that_had_ended_keeps_its_result_and_its_run_waits_for_the_pod() {
    check(OUTLIVED, |sim, run| {
        sim.pass(seconds(4));
        sim.halt(run, Halt::Terminate);
        sim.pass(seconds(2));
        assert_eq!(sim.phase(run), Phase::Running);
        assert_ends(sim, run, Phase::Failed, "good=Succeeded");
    });
}

const WIPED: &str = "
    templates:
    - {name: main, steps: [[{name: a, withSequence: {count: 8}, <<sleep {{item}}; wipe>>}]]}";

/// The checker fails a node that runs twice.
#[test]
fn a_pod_whose_start_is_wiped_from_its_status_is_never_replaced() {
    for millis in (0..120).step_by(4) {
        for fault in [|sim: &mut Sim| sim.stop_database(seconds(8)), |sim: &mut Sim| sim.crash_worker(0)] {
            let mut sim = Sim::new(Options { workers: 1, ..Options::default() });
            sim.pass(seconds(5));
            let run = sim.submit(&spec(WIPED));
            sim.pass(std::time::Duration::from_millis(millis));
            fault(&mut sim);
            assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Failed, 8));
        }
    }
    for seed in 0..40 {
        let mut sim = Sim::new(Options { seed, shard_size: 2, chaos: seconds(60), ..Options::default() });
        let run = sim.submit(&spec(WIPED));
        assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Failed, 8));
    }
}

#[test]
fn a_pod_that_is_turned_away_during_a_database_outage_is_replaced() {
    for millis in (0..120).step_by(4) {
        let mut sim = Sim::new(Options { workers: 1, ..Options::default() });
        sim.pass(seconds(5));
        let run = sim.submit(&spec("\ntemplates:\n- {name: main, steps: [[{name: a, <<reject 1>>}]]}"));
        sim.pass(std::time::Duration::from_millis(millis));
        sim.stop_database(seconds(4));
        assert_ends(&mut sim, run, Phase::Succeeded, "a=Succeeded");
    }
}

#[test]
fn a_killed_steps_log_is_kept_before_its_pod_is_deleted() {
    let text = "
        podGC: {strategy: OnPodCompletion, deleteDelayDuration: 0s}
        templateDefaults: {archiveLocation: {archiveLogs: true, s3: {endpoint: store, bucket: b, key: logs}}}
        templates:
        - {name: main, steps: [[{name: a, <<serve; linger 30>>}, {name: b, <<pend>>}]]}";
    check(text, |sim, run| {
        sim.pass(seconds(5));
        sim.halt(run, Halt::Terminate);
        assert_ends(sim, run, Phase::Failed, "a=Failed b=Failed");
        let killed = sim.node(run, "a");
        assert_eq!(killed.message, "workflow shutdown with strategy:  Terminate");
        assert_eq!(killed.data.outputs.artifact("main-logs").unwrap().fields["s3"]["key"], "logs/main.log");
        sim.settle();
        assert_eq!(sim.pod_names(), [""; 0]);
    });
}

#[test]
fn a_member_of_a_container_set_that_cannot_start_fails_its_step_and_hangs_no_dependent() {
    for member in ["a", "b", "main"] {
        let text = format!(
            "
            templates:
            - {{name: main, steps: [[{{name: set, template: set}}]]}}
            - name: set
              metadata: {{annotations: {{do: sleep 5; unstartable {member}}}}}
              containerSet:
                containers:
                - {{name: a, image: none, command: ['true']}}
                - {{name: b, image: none, command: ['true'], dependencies: [a]}}
                - {{name: main, image: none, command: ['true'], dependencies: [b]}}"
        );
        check(&text, |sim, run| {
            assert_ends(sim, run, Phase::Failed, "set=Failed");
            let message = sim.node(run, "set").message;
            assert!(message.starts_with(&format!("{member}: StartError (exit code 128)")), "{message}");
        });
    }
}
