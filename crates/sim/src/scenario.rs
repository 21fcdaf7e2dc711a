//! What one seed stands for.

use std::collections::BTreeSet;
use std::time::Duration;

use tiphys_model::{Halt, Phase, RunId};

use crate::generate::{self, SEMAPHORE};
use crate::rng::Rng;
use crate::{Damage, Options, Sabotage, Sim, Tree};

fn start(specs: &[String], options: Options) -> (Sim, Vec<RunId>) {
    let mut sim = Sim::new(options);
    sim.semaphores.insert(SEMAPHORE.0.into(), SEMAPHORE.1);
    let runs = specs.iter().map(|spec| sim.submit(spec)).collect();
    (sim, runs)
}

/// Each run's tree at its end, and again after a manual retry if it failed.
fn trees(sim: &mut Sim, runs: &[RunId]) -> Vec<Tree> {
    let mut trees = Vec::new();
    for &run in runs {
        let phase = sim.finish(run);
        trees.push(sim.tree(run));
        if phase.is_failure() {
            sim.retry(run, true, &[], &[]);
            sim.finish(run);
            trees.push(sim.tree(run));
        }
    }
    sim.settle();
    trees
}

fn outline(tree: &Tree) -> BTreeSet<String> {
    tree.nodes
        .values()
        .map(|node| format!("{} {} {}", node["name"], node["phase"], node["message"]))
        .collect()
}

fn assert_same(expected: &[Tree], actual: &[Tree], promise: &str) {
    for (expected, actual) in expected.iter().zip(actual) {
        // One difference shows in every node above it, so the outlines tell most.
        let (ours, theirs) = (outline(expected), outline(actual));
        let (lost, gained): (Vec<_>, Vec<_>) =
            (ours.difference(&theirs).collect(), theirs.difference(&ours).collect());
        assert!(lost.is_empty() && gained.is_empty(), "{promise}: lost {lost:#?}, and gained {gained:#?}");
        for (id, node) in &expected.nodes {
            assert_eq!(Some(node), actual.nodes.get(id), "{promise}");
        }
    }
    assert_eq!(expected, actual, "{promise}");
}

/// The workflows of a seed, as the specs that [`Sim::submit`] takes.
pub fn specs(seed: u64) -> Vec<String> {
    let mut rng = Rng(seed);
    (0..if rng.percent(25) { 2 } else { 1 }).map(|_| generate::spec(&mut rng)).collect()
}

fn reference(specs: &[String]) -> Vec<Tree> {
    let (mut sim, runs) = start(specs, Options { shard_size: u32::MAX, workers: 1, ..Options::default() });
    trees(&mut sim, &runs)
}

/// P6: the same trees at shard sizes 1, 7 and unlimited, with every engine reloaded after every commit.
pub fn shards_are_invisible(seed: u64) {
    let specs = specs(seed);
    let expected = reference(&specs);
    for shard_size in [1, 7, u32::MAX] {
        let (mut sim, runs) = start(
            &specs,
            Options { seed, shard_size, workers: 3, reload_always: true, ..Options::default() },
        );
        assert_same(&expected, &trees(&mut sim, &runs), &format!("P6 at shard size {shard_size}"));
    }
}

/// Runs a seed's workflows through faults. Unless a user halts one, each must end as it would have
/// without them. Returns a fingerprint of all that happened.
pub fn faults_change_nothing(seed: u64, sabotage: Option<Sabotage>) -> (Duration, (u64, u64)) {
    let (specs, mut rng) = (specs(seed), Rng(!seed));
    let options = Options {
        seed,
        shard_size: rng.pick(&[1, 2, 7, 500]),
        workers: 1 + rng.below(3),
        unscheduled_cap: rng.pick(&[1, 3, 5000]),
        chaos: Duration::from_secs(rng.pick(&[20, 120, 400])),
        sabotage,
        window: [1, 3, 150_000][(seed / 3 % 3) as usize],
        ..Options::default()
    };
    let (mut sim, runs) = start(&specs, options);
    // The run that it is compared with has none.
    sim.kube.has_mesh = seed % 3 == 1;
    let mut meddle = |sim: &mut Sim| {
        let most = rng.pick(&[300, 5000, 60_000]);
        sim.pass(rng.millis(most));
        rng.below(8)
    };
    match meddle(&mut sim) {
        command @ 0..2 => {
            sim.halt(runs[0], [Halt::Stop, Halt::Terminate][command]);
            if meddle(&mut sim) == 0 {
                sim.halt(runs[0], Halt::Terminate);
            }
            // Timing decides what a halt cuts short, so there is no tree to compare with.
            let trees = trees(&mut sim, &runs);
            assert!(trees.iter().all(|tree| tree.phase != Phase::Error), "P3: a halted run ended in Error");
        }
        command => {
            if command == 2 {
                sim.pause(runs[0], true);
                meddle(&mut sim);
                sim.pause(runs[0], false);
            }
            assert_same(&reference(&specs), &trees(&mut sim, &runs), "P3");
        }
    }
    (sim.elapsed(), sim.writes())
}

/// P9: one shard, or its letters, cannot be read or kill whoever reads them. Its run ends in Error, and
/// the run beside it as it would have alone. Returns how many processes died of it.
pub fn damage_stays_in_its_run(seed: u64) -> u32 {
    let mut rng = Rng(seed);
    let specs = [generate::spec(&mut rng), generate::spec(&mut rng)];
    let chaos = Duration::from_secs(rng.pick(&[0, 0, 60]));
    let options = Options {
        seed,
        shard_size: rng.pick(&[1, 7]),
        workers: 1 + rng.below(3),
        chaos,
        ..Options::default()
    };
    let (mut sim, runs) = start(&specs, options);
    let most = rng.pick(&[100, 2000, 20_000]);
    sim.pass(rng.millis(most));
    let damage = rng.pick(&[
        Damage::DeadlyShard,
        Damage::DeadlyLetters,
        Damage::UnreadableShard,
        Damage::UnreadableLetters,
    ]);
    sim.damage(runs[1], rng.below(8), damage);

    let phase = sim.finish(runs[1]);
    // A shard that had nothing left to do but seal has done its work.
    let is_spared =
        matches!(damage, Damage::DeadlyLetters | Damage::UnreadableLetters) || sim.db.damaged.is_none();
    assert!(phase == Phase::Error || is_spared, "P9: a run with a damaged shard is {phase}");
    assert_same(&reference(&specs[..1]), &trees(&mut sim, &runs[..1]), "P9");
    assert!(sim.killed <= 4 || !chaos.is_zero(), "P9: {} processes have died of one shard", sim.killed);
    sim.killed
}
