//! Parallelism, locks, `failFast` and failure budgets. The checker watches P5 in all of them.

use tiphys_model::{Halt, Phase, Wait};
use tiphys_sim::{Options, Sim};

use crate::{assert_ends, assert_phases, check, seconds, spec};

#[test]
fn parallelism_is_used_in_full_and_never_exceeded() {
    for limit in ["parallelism: 3\ntemplates:\n- name: main", "templates:\n- name: main\n  parallelism: 3"] {
        check(
            &format!("\n{limit}\n  steps: [[{{name: a, withSequence: {{count: 20}}, <<sleep 5>>}}]]"),
            |sim, run| {
                assert_eq!((sim.finish(run), sim.peak()), (Phase::Succeeded, 3));
            },
        );
    }
}

#[test]
fn the_cap_on_unscheduled_pods_holds_across_shards() {
    let mut sim = Sim::new(Options { shard_size: 4, unscheduled_cap: 10, ..Options::default() });
    let run = sim.submit(&spec(
        "\ntemplates:\n- {name: main, steps: [[{name: a, withSequence: {count: 100}, <<pend>>}]]}",
    ));
    sim.pass(seconds(60));
    let summary = sim.summary(run);
    assert_eq!(
        (sim.pod_names().len(), summary.pods.unstarted, summary.waits[&Wait::UnscheduledCap].count),
        (10, 90, 90)
    );
}

#[test]
fn fail_fast_starts_nothing_after_a_failure() {
    let text = "
        templates:
        - name: main
          parallelism: 1
          failFast: true
          steps: [[{name: a, withItems: [0, 0, 1, 0, 0], <<exit {{item}}>>}]]";
    check(text, |sim, run| {
        assert_ends(
            sim,
            run,
            Phase::Failed,
            "a(1:0)=Succeeded a(2:1)=Failed a(3:0)=absent a(4:0)=absent [0]=Failed",
        );
        assert_eq!(sim.tree(run).message, "template has failed or errored children and failFast enabled");
    });
}

#[test]
fn fail_fast_in_one_shard_starts_nothing_in_another() {
    let text = "
        templates:
        - name: main
          parallelism: 2
          failFast: true
          steps: [[{name: a, withItems: [sleep 10; exit 1, sleep 60, sleep 60, sleep 60], <<{{item}}>>}]]";
    check(text, |sim, run| assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Failed, 2)));
}

const BUDGET: &str = "
    templates:
    - name: main
      parallelism: 1
      metadata: {annotations: {tiphys.io/failure-budget: BUDGET}}
      steps:
      - [{name: a, withItems: [flaky, flaky, sleep 5, flaky, sleep 5, sleep 5, sleep 5, sleep 5], <<{{item}}>>}]
      - [{name: next, template: pod}]";

#[test]
fn failures_within_the_budget_are_tolerated_and_can_be_retried() {
    check(&BUDGET.replace("BUDGET", "'3'"), |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "a(3:flaky)=Failed next=Succeeded");
        sim.retry(run, false, &["a(3:flaky)"], &[]);
        assert_ends(sim, run, Phase::Succeeded, "a(0:flaky)=Failed a(3:flaky)=Succeeded");
        assert_eq!(sim.ran(run)[9..], ["wf[0].a(3:flaky)", "wf[1].next"]);
    });
}

#[test]
fn a_spent_budget_halts_its_loop() {
    check(&BUDGET.replace("BUDGET", "25%"), |sim, run| {
        assert_ends(sim, run, Phase::Failed, "a(3:flaky)=Failed next=absent");
        assert!(sim.ran(run).len() <= 5, "{:?}", sim.ran(run));
    });
}

#[test]
fn a_budget_counts_the_failures_of_every_shard() {
    // Under `parallelism: 1` the loop would stay in one shard.
    let text = BUDGET.replace("parallelism: 1", "parallelism: 2");
    check(&text.replace("BUDGET", "'3'"), |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "a(3:flaky)=Failed next=Succeeded");
    });
    check(&text.replace("BUDGET", "'2'"), |sim, run| {
        assert_ends(sim, run, Phase::Failed, "a(3:flaky)=Failed next=absent");
        assert!(sim.ran(run).len() < 8, "{:?}", sim.ran(run));
    });
}

const LOCKED: &str = "
    priority: 0
    synchronization: {mutexes: [{name: m}]}
    hooks: {exit: {<<holds m=1; sleep 5>>}}
    templates:
    - {name: main, steps: [[{name: a, <<holds m=1; sleep 10; linger 20>>}]]}";

#[test]
fn a_workflows_lock_passes_by_priority_and_only_at_the_barrier() {
    check(LOCKED, |sim, first| {
        sim.pass(seconds(1));
        let (older, urgent) =
            (sim.submit(&spec(LOCKED)), sim.submit(&spec(&LOCKED.replace("priority: 0", "priority: 9"))));
        sim.pass(seconds(1));
        assert!(
            sim.summary(older).waits[&Wait::Lock].message.starts_with("Waiting for default/Mutex/m lock.")
        );
        sim.halt(first, Halt::Stop);
        assert_eq!(sim.finish(urgent), Phase::Succeeded);
        assert_eq!((sim.phase(first), sim.phase(older)), (Phase::Failed, Phase::Running));
        assert_eq!(sim.finish(older), Phase::Succeeded);
    });
}

#[test]
fn a_workflow_that_waits_for_its_lock_can_be_terminated() {
    check(LOCKED, |sim, first| {
        sim.pass(seconds(1));
        let second = sim.submit(&spec(LOCKED));
        sim.halt(second, Halt::Terminate);
        assert_eq!((sim.finish(second), sim.ran(second).len()), (Phase::Failed, 0));
        assert_eq!(sim.finish(first), Phase::Succeeded);
    });
}

const SEMAPHORE: &str = "
    templates:
    - {name: main, steps: [[{name: a, template: guarded, withSequence: {count: 200}}]]}
    - name: guarded
      synchronization: {semaphores: [{configMapKeyRef: {name: sizes, key: s}}]}
      metadata: {annotations: {do: holds s=4; sleep 1}}
      container: {image: none}";

#[test]
fn a_semaphore_holds_across_shards_and_its_waiters_are_bounded() {
    let mut sim = Sim::new(Options { shard_size: 100, ..Options::default() });
    sim.set_semaphore("default/ConfigMap/sizes/s", 4);
    let run = sim.submit(&spec(SEMAPHORE));
    sim.pass(seconds(2));
    assert!(sim.summary(run).pods.unstarted > 50);
    assert_eq!((sim.finish(run), sim.peak(), sim.ran(run).len()), (Phase::Succeeded, 4, 200));
}

#[test]
fn a_semaphore_that_does_not_exist_is_an_error() {
    check(&SEMAPHORE.replace("200", "2"), |sim, run| {
        assert_ends(sim, run, Phase::Failed, "a(0:0)=Error a(1:1)=Error")
    });
}

#[test]
fn a_cache_hit_runs_no_pod_and_frees_its_lock() {
    let text = "
        templates:
        - {name: main, steps: [[{name: a, template: cached, withItems: [0, 1, 2]}]]}
        - name: cached
          synchronization: {mutexes: [{name: m}]}
          memoize: {key: k, maxAge: 1h, cache: {configMap: {name: cache}}}
          outputs: {parameters: [{name: p, valueFrom: {path: /p}}]}
          metadata: {annotations: {do: set p kept}}
          container: {image: none, command: ['true']}";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "a(2:2)=Succeeded");
        assert_eq!(sim.ran(run).len(), 1);
        assert_eq!(sim.node(run, "a(2:2)").data.outputs.parameters[0].value.as_deref(), Some("kept"));

        sim.pass(seconds(3601));
        let later = sim.submit(&spec(text));
        sim.finish(later);
        assert_phases(sim, later, "a(0:0)=Succeeded");
        assert_eq!(sim.ran(later).len(), 1);
    });
}

#[test]
fn calls_that_parallelism_lines_up_find_the_first_ones_result() {
    let text = "
        parallelism: 1
        templates:
        - {name: main, steps: [[{name: a, template: cached, withItems: [0, 1, 2, 3]}]]}
        - {name: cached, memoize: {key: k, maxAge: 1h, cache: {configMap: {name: cache}}}, container: {image: none}}";
    check(text, |sim, run| assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Succeeded, 1)));
}
