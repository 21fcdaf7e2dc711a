//! Generated workflows, with most of their templates put in pools.

use std::time::Duration;

use serde_json::{Value, json};
use tiphys_model::{Halt, labels};

use super::{Workflow, assert_same, finish, start, undisturbed, workflows};
use crate::rng::Rng;
use crate::{Options, Sabotage};

/// The workflow less what no pool can run, and the same with the annotation.
pub(super) fn with_and_without(workflow: &Workflow, rng: &mut Rng) -> (Workflow, Workflow) {
    let mut plain: Value = serde_json::from_str(&workflow.spec).expect("generated workflows are JSON");
    let mut sizes = Vec::new();
    for (index, template) in plain["templates"].as_array_mut().into_iter().flatten().enumerate() {
        if template["retryStrategy"].is_object() {
            template["retryStrategy"]["affinity"] = Value::Null;
        }
        let script = template["metadata"]["annotations"]["do"].as_str().unwrap_or_default().to_owned();
        if template["container"].is_object()
            && template["daemon"].is_null()
            && !script.contains("pend")
            && rng.percent(80)
        {
            template["container"]["env"] = json!([{"name": "DO", "value": script}]);
            template["metadata"] = Value::Null;
            for output in template["outputs"]["parameters"].as_array_mut().into_iter().flatten() {
                output["valueFrom"]["path"] =
                    format!("/{{{{pod.name}}}}/{}", output["name"].as_str().unwrap_or_default()).into();
            }
            sizes.push((index, rng.pick(&["1", "2", "5"]), rng.pick(&["1", "1", "3"])));
        }
    }
    let mut pooled = plain.clone();
    for (index, pods, concurrency) in sizes {
        pooled["templates"][index]["metadata"] =
            json!({"annotations": {labels::POOL: pods, labels::POOL_CONCURRENCY: concurrency}});
    }
    let [plain, pooled] =
        [plain, pooled].map(|spec| Workflow { spec: spec.to_string(), is_racy: workflow.is_racy });
    (plain, pooled)
}

/// Sizes of shards and of the cap, workers, and a time of faults.
pub(super) fn drawn_options(seed: u64, rng: &mut Rng) -> Options {
    Options {
        seed,
        shard_size: rng.pick(&[1, 2, 7, 500]),
        workers: 1 + rng.below(3),
        unscheduled_cap: rng.pick(&[1, 3, 5000]),
        chaos: Duration::from_secs(rng.pick(&[0, 20, 120])),
        ..Options::default()
    }
}

/// Runs a seed's workflows in pools, through faults. Unless pods are lost or a user halts a run, each must end
/// as it would have with a pod for each step, and no fault. Returns how many items ran.
pub fn pools_change_nothing(seed: u64, sabotage: Option<Sabotage>) -> usize {
    let mut rng = Rng::of(&format!("pooling {seed}"));
    let (plain, pooled): (Vec<_>, Vec<_>) =
        workflows(seed).iter().map(|it| with_and_without(it, &mut rng)).unzip();
    let loses_pool_pods = rng.percent(40);
    let options = drawn_options(seed, &mut rng);
    let options = Options { mesh: rng.percent(30), loses_pool_pods, sabotage, ..options };
    let (mut sim, runs) = start(&pooled, options);
    let most = rng.pick(&[300, 5000, 30_000]);
    sim.pass(rng.millis(most));
    let command = rng.below(8);
    match command {
        0 | 1 => sim.halt(runs[0], [Halt::Stop, Halt::Terminate][command]),
        2 => {
            sim.pause(runs[0], true);
            sim.pass(rng.millis(most));
            sim.pause(runs[0], false);
        }
        _ => {}
    }
    let trees = finish(&mut sim, &runs);
    if command > 1 && !loses_pool_pods && !plain.iter().all(|workflow| workflow.is_racy) {
        assert_same(&plain, &undisturbed(&plain), &trees, "pools are invisible");
    }
    sim.items_run()
}
