//! Generated workflows, from a fixed set of seeds. `tiphys-sim` runs any number more.

use std::panic::catch_unwind;

use tiphys_sim::{Sabotage, scenario};

fn each_seed(seeds: std::ops::Range<u64>, check: fn(u64)) {
    let failed: Vec<_> = seeds.filter(|&seed| catch_unwind(|| check(seed)).is_err()).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
}

#[test]
fn the_tree_is_the_same_at_shard_size_1_7_and_unlimited_with_a_reload_after_every_commit() {
    each_seed(0..40, scenario::shards_are_invisible);
}

#[test]
fn the_promises_hold_through_faults_and_commands() {
    each_seed(0..100, |seed| _ = scenario::faults_change_nothing(seed, None));
}

#[test]
fn a_seed_replays_its_run() {
    each_seed(0..8, |seed| {
        assert_eq!(scenario::faults_change_nothing(seed, None), scenario::faults_change_nothing(seed, None))
    });
}

#[test]
fn the_checks_fail_without_the_gate_or_without_fencing() {
    for sabotage in [Sabotage::Gate, Sabotage::Fencing] {
        let is_caught =
            |seed| catch_unwind(|| scenario::faults_change_nothing(seed, Some(sabotage))).is_err();
        assert!((0..500).any(is_caught), "nothing noticed {sabotage:?}");
    }
}
