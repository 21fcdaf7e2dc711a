//! Pools: how many pods they make, and what halts, budgets and broken pods do to their items.

use tiphys_model::{Halt, Phase, RunId};
use tiphys_sim::Sim;

use crate::{assert_ends, assert_phases, check, seconds};

/// A loop of `count` items that do `item`, in a pool of two pods that do `pod`. `more` adds to the Steps.
fn pooled(count: u32, item: &str, pod: &str, more: &str) -> String {
    format!(
        "
        templates:
        - {{name: main, {more} steps: [[{{name: a, template: work, withSequence: {{count: {count}}}}}]]}}
        - name: work
          metadata: {{annotations: {{tiphys.io/pool: '2', do: '{pod}'}}}}
          container: {{image: none, command: ['true'], env: [{{name: DO, value: '{item}'}}]}}"
    )
}

fn count(sim: &Sim, run: RunId, phase: Phase) -> u32 {
    sim.summary(run).pods.get(phase)
}

#[test]
fn many_items_share_a_few_pods() {
    check(&pooled(300, "", "", ""), |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "a(299:299)=Succeeded");
        assert_eq!((sim.items_run(), count(sim, run, Phase::Succeeded)), (300, 300));
        assert!(sim.pods_made() <= 2, "{} pods", sim.pods_made());
    });
}

#[test]
fn one_item_gets_one_pod_and_none_gets_none() {
    for items in [0, 1] {
        check(&pooled(items, "sleep 5", "", ""), |sim, run| {
            assert_eq!((sim.finish(run), sim.pods_made()), (Phase::Succeeded, items.into()));
        });
    }
}

#[test]
fn a_pod_that_has_run_items_keeps_their_logs_though_it_never_showed_as_running() {
    check(&pooled(1, "", "unreported", ""), |sim, run| {
        assert_eq!((sim.finish(run), sim.items_run()), (Phase::Succeeded, 1));
        sim.settle();
        assert_eq!(sim.pod_names().len(), 1);
    });
}

#[test]
fn a_suspended_run_starts_no_item_and_keeps_no_pod() {
    check(&pooled(40, "sleep 2", "", ""), |sim, run| {
        sim.pass(seconds(5));
        sim.pause(run, true);
        sim.pass(seconds(4));
        let before = sim.items_run();
        sim.pass(seconds(60));
        assert!(sim.items_run() == before && before < 12, "{before}, then {}", sim.items_run());
        assert_eq!(sim.summary(run).pools.values().map(|pool| pool.pods.get(Phase::Running)).sum::<u32>(), 0);
        sim.pause(run, false);
        assert_eq!((sim.finish(run), sim.items_run()), (Phase::Succeeded, 40));
    });
}

#[test]
fn a_halt_ends_running_items_and_a_retry_runs_them_again() {
    for halt in [Halt::Stop, Halt::Terminate] {
        check(&pooled(6, "sleep 100", "", ""), |sim, run| {
            sim.pass(seconds(150));
            sim.halt(run, halt);
            assert_eq!((sim.finish(run), sim.items_run()), (Phase::Failed, 4));
            assert!(sim.elapsed() < seconds(170));
            sim.retry(run, true, &[], &[]);
            assert_eq!((sim.finish(run), sim.items_run()), (Phase::Succeeded, 8));
        });
    }
}

#[test]
fn items_that_waited_when_a_budget_was_spent_count_as_unstarted() {
    let budget = "metadata: {annotations: {tiphys.io/failure-budget: '3'}},";
    check(&pooled(200, "sleep 5; flaky", "", budget), |sim, run| {
        assert_eq!(sim.finish(run), Phase::Failed);
        assert_eq!(count(sim, run, Phase::Failed) as usize, sim.items_run());
        assert!(sim.items_run() <= 8, "{} ran", sim.items_run());
        sim.retry(run, true, &[], &[]);
        assert_eq!((sim.finish(run), count(sim, run, Phase::Succeeded)), (Phase::Succeeded, 200));
    });
}

#[test]
fn items_fail_with_the_reason_that_no_pod_of_their_pool_can_run() {
    for (pod, phase, reason) in
        [("deny", Phase::Error, "denied by a policy"), ("exit 3", Phase::Failed, "keep failing")]
    {
        check(&pooled(5, "", pod, ""), |sim, run| {
            sim.finish(run);
            assert_phases(sim, run, &format!("a(0:0)={phase} a(4:4)={phase}"));
            let message = sim.node(run, "a(4:4)").message;
            assert!(
                message.contains(reason) && sim.pods_made() < 12,
                "{message}, after {} pods",
                sim.pods_made()
            );
        });
    }
}

#[test]
fn pods_that_are_never_scheduled_do_not_hold_up_a_halt() {
    check(&pooled(5, "", "pend", ""), |sim, run| {
        sim.pass(seconds(30));
        sim.halt(run, Halt::Terminate);
        assert_eq!((sim.finish(run), sim.items_run()), (Phase::Failed, 0));
    });
}

#[test]
fn a_broken_shard_ends_a_run_that_has_a_pool() {
    for is_root in [true, false] {
        check(&pooled(20, "sleep 10", "", ""), |sim, run| {
            sim.pass(seconds(5));
            if is_root {
                sim.spoil_root(run)
            } else {
                sim.spoil_shard_of(run, "a(1:1)")
            }
            assert_eq!(sim.finish(run), Phase::Error);
        });
    }
}
