//! The promises, mostly on generated workflows from a fixed set of seeds. `tiphys-sim` runs any number more.

use std::panic::catch_unwind;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tiphys_model::Phase;
use tiphys_sim::scenario::Trace;
use tiphys_sim::{Feature, Options, Sabotage, Sim, scenario};

use crate::{assert_ends, seconds, spec};

fn each_seed(seeds: std::ops::Range<u64>, check: fn(u64)) {
    let failed: Vec<_> = seeds.filter(|&seed| catch_unwind(|| check(seed)).is_err()).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
}

#[test]
fn the_tree_is_the_same_at_shard_size_1_7_and_unlimited_with_a_reload_after_every_commit() {
    each_seed(0..40, scenario::shards_are_invisible);
}

/// `None` for a seed that has failed.
static FIRST_SEEDS: LazyLock<Vec<Option<Trace>>> = LazyLock::new(|| {
    (0..100).map(|seed| catch_unwind(|| scenario::faults_change_nothing(seed, None)).ok()).collect()
});

#[test]
fn the_promises_hold_through_faults_and_commands() {
    let failed: Vec<_> = (0..FIRST_SEEDS.len()).filter(|&seed| FIRST_SEEDS[seed].is_none()).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
}

#[test]
fn edited_limits_hold_and_change_no_result() {
    each_seed(0..60, scenario::edited_limits_hold);
}

#[test]
fn live_retries_race_with_everything_and_run_nothing_else_twice() {
    static RETRIED: AtomicUsize = AtomicUsize::new(0);
    each_seed(0..40, |seed| _ = RETRIED.fetch_add(scenario::live_retries_lose_nothing(seed), Relaxed));
    // In this one, a shard reads a terminate together with the order that unseals it.
    scenario::live_retries_lose_nothing(368);
    // And here a loop is reopened while the leader cannot read that one of its shards has sealed.
    scenario::live_retries_lose_nothing(18547);
    assert!(RETRIED.load(Relaxed) > 20, "the retries were for {RETRIED:?} items");
}

#[test]
fn every_feature_takes_effect_in_the_first_seeds() {
    let is_seen = |feature| FIRST_SEEDS.iter().flatten().any(|trace| trace.features.contains(feature));
    let missing: Vec<_> = Feature::ALL.iter().filter(|feature| !is_seen(feature)).collect();
    assert!(missing.is_empty(), "no seed has {missing:?}");
}

#[test]
fn a_loop_that_runs_one_item_at_a_time_keeps_its_order_through_a_pause() {
    for seed in 0..20 {
        let mut sim = Sim::new(Options { seed, shard_size: 1, ..Options::default() });
        let run = sim.submit(&spec(
            "
            templates:
            - {name: main, parallelism: 1, steps: [[{name: a, withSequence: {count: 6}, <<sleep 10>>}]]}",
        ));
        for paused in [true, false] {
            sim.pass(seconds(15));
            sim.pause(run, paused);
        }
        assert_eq!(sim.finish(run), Phase::Succeeded);
        assert!(sim.ran(run).is_sorted(), "{:?}", sim.ran(run));
    }
}

#[test]
fn pools_give_the_same_tree_and_run_no_item_twice() {
    let items: Vec<_> =
        (0..80).map(|seed| catch_unwind(|| scenario::pools_change_nothing(seed, None)).ok()).collect();
    let failed: Vec<_> = (0..items.len()).filter(|&seed| items[seed].is_none()).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    assert!(items.into_iter().flatten().sum::<usize>() > 300, "next to nothing ran in a pool");
}

#[test]
fn an_item_runs_twice_if_its_claim_is_not_committed() {
    let breaks_p2 = |seed| {
        let panic = catch_unwind(|| scenario::pools_change_nothing(seed, Some(Sabotage::ClaimCommit))).err();
        panic.is_some_and(|panic| {
            panic.downcast_ref::<String>().is_some_and(|text| text.contains("has run twice"))
        })
    };
    assert!((0..300).any(breaks_p2));
}

/// In this seed a pod is deleted for its `pendingTimeout` just after its step has succeeded.
#[test]
fn a_proxy_that_exits_1_as_its_pod_is_deleted_is_not_blamed() {
    assert!(scenario::faults_change_nothing(3841, None).features.contains(&Feature::PendingTimeoutPassed));
}

#[test]
fn a_seed_replays_its_run() {
    each_seed(0..8, |seed| {
        assert_eq!(scenario::faults_change_nothing(seed, None), scenario::faults_change_nothing(seed, None))
    });
}

#[test]
fn the_checks_fail_without_the_gate_or_fencing_or_the_uid_precondition() {
    for sabotage in [Sabotage::Gate, Sabotage::Fencing, Sabotage::Uid] {
        let is_caught =
            |seed| catch_unwind(|| scenario::faults_change_nothing(seed, Some(sabotage))).is_err();
        assert!((0..500).any(is_caught), "nothing noticed {sabotage:?}");
    }
}

#[test]
fn the_object_tells_the_truth_whatever_its_users_do_and_whenever_the_leader_dies() {
    each_seed(0..60, |seed| {
        let (runs, retries) = scenario::users_break_no_promise(seed, None);
        assert!(runs + retries as usize >= 2, "the users did next to nothing");
    });
}

#[test]
fn the_checks_fail_without_the_workflows_finalizer_or_the_guard_on_its_version() {
    for sabotage in [Sabotage::Finalizer, Sabotage::Version] {
        let breaks_p1 = |seed| {
            let panic = catch_unwind(|| scenario::users_break_no_promise(seed, Some(sabotage))).err();
            panic.is_some_and(|panic| {
                panic.downcast_ref::<String>().is_some_and(|text| text.starts_with("P1"))
            })
        };
        assert!((0..100).any(breaks_p1), "nothing noticed {sabotage:?}");
    }
}

#[test]
fn a_broken_root_ends_its_run_only_once_the_other_shards_pods_have_ended() {
    let mut sim = Sim::new(Options { shard_size: 1, ..Options::default() });
    let run = sim.submit(&spec(
        "
        templates:
        - {name: main, steps: [[{name: a, withItems: [sleep 10, serve; linger 25], <<{{item}}>>}]]}",
    ));
    sim.pass(seconds(5));
    sim.spoil_root(run);
    sim.pass(seconds(20));
    assert_eq!(sim.phase(run), Phase::Running);
    assert_eq!(sim.finish(run), Phase::Error);
    sim.settle();
}

#[test]
fn a_broken_child_shard_fails_the_run_with_its_cause_whatever_continue_on_says() {
    let each = "name: a, withItems: [1, 9], continueOn: {failed: true, error: true}, <<sleep {{item}}>>";
    let bodies = [
        format!("dag: {{tasks: [{{{each}}}, {{name: b, dependencies: [a], template: pod}}]}}"),
        format!("steps: [[{{{each}}}], [{{name: b, template: pod}}]]"),
    ];
    for body in bodies {
        let mut sim = Sim::new(Options { shard_size: 1, ..Options::default() });
        let run = sim.submit(&spec(&format!("\nonExit: pod\ntemplates:\n- {{name: main, {body}}}")));
        sim.pass(seconds(5));
        sim.spoil_shard_of(run, "a(1:9)");
        assert_ends(&mut sim, run, Phase::Error, "a(0:1)=Succeeded b=absent wf.onExit=Succeeded");
        assert!(sim.tree(run).message.contains("a row is too large"), "{}", sim.tree(run).message);
        sim.settle();
    }
}

#[test]
fn a_template_that_calls_itself_twice_without_end_fails_the_run_at_a_limit() {
    for calls in [
        "{name: a, template: main}, {name: b, template: main}",
        "{name: a, template: main, withItems: [0, 1]}",
    ] {
        let mut sim = Sim::new(Options::default());
        let run = sim.submit(&spec(&format!("\ntemplates:\n- {{name: main, steps: [[{calls}]]}}")));
        assert_eq!(sim.finish(run), Phase::Error);
        assert!(sim.summary(run).nodes < 5000, "{} nodes", sim.summary(run).nodes);
        assert!(sim.tree(run).message.contains("Maximum recursion depth exceeded 100 times"));
    }
}
