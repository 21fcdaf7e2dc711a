//! Generated workflows whose limits are edited while they run.

use serde_json::{Value, json};
use tiphys_model::labels;

use super::pools::{drawn_options, with_and_without};
use super::{assert_same, finish, start, undisturbed, workflows};
use crate::rng::Rng;

/// Raises, lowers, brings and takes away limits, through faults. The checker holds each size from when all
/// shards have read it, and a limit changes no result.
pub fn edited_limits_hold(seed: u64) {
    let mut rng = Rng::of(&format!("limits {seed}"));
    let (plain, pooled): (Vec<_>, Vec<_>) =
        workflows(seed).iter().map(|it| with_and_without(it, &mut rng)).unzip();
    let options = drawn_options(seed, &mut rng);
    let (mut sim, runs) = start(if rng.percent(30) { &pooled } else { &plain }, options);
    let spec: Value = serde_json::from_str(&plain[0].spec).expect("generated workflows are JSON");
    let templates = spec["templates"].as_array().expect("they have templates");
    // A daemon keeps its permits, so a low limit would hold its followers back for ever, as in Argo.
    let least = if templates.iter().any(|it| it["daemon"] == true) { 50 } else { 1 };
    for _ in 0..1 + rng.below(6) {
        let most = rng.pick(&[50, 1000, 10_000]);
        sim.pass(rng.millis(most));
        let size = rng.pick(&[None, Some(1), Some(2), Some(3), Some(10)]).map(|size: u32| size.max(least));
        let name = templates[rng.below(templates.len())]["name"].as_str().unwrap_or_default();
        let annotate = |prefix| json!({"metadata": {"annotations": {format!("{prefix}/{name}"): size.map(|it| it.to_string())}}});
        let patch = match rng.below(6) {
            0 => json!({"spec": {"priority": size}}),
            1 => annotate(labels::POOL_OF),
            2 | 3 => annotate(labels::PARALLELISM_OF),
            _ => json!({"spec": {"parallelism": size}}),
        };
        sim.patch(runs[0], &patch);
    }
    let trees = finish(&mut sim, &runs);
    // There the limit decides what starts before the failure.
    if !plain[0].spec.contains(r#""failFast":true"#) && !plain.iter().all(|workflow| workflow.is_racy) {
        assert_same(&plain, &undisturbed(&plain), &trees, "limits change no result");
    }
}
