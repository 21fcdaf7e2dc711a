//! The bare client that the benchmarks measure Tiphys against.

use anyhow::Result;
use serde_json::Value;
use tiphys_loadtest::api::pods_path;
use tiphys_loadtest::floor;
use tiphys_loadtest::kubelet::Script;

use crate::rig::{builder, fan_out, wait_for_started_pods};

/// Otherwise the benchmarks would count a larger pod as our cost, or a smaller one as our gain.
#[test]
fn the_floor_makes_the_same_pod_as_tiphys() -> Result<()> {
    fn fields(value: &Value, at: &str) -> Vec<String> {
        match value {
            Value::Object(all) => {
                all.iter().flat_map(|(key, it)| fields(it, &format!("{at}/{key}"))).collect()
            }
            Value::Array(all) => all.iter().flat_map(|it| fields(it, at)).collect(),
            _ => vec![at.to_owned()],
        }
    }
    let Some(stack) = builder().script(|_| Script::unscheduled()).start() else { return Ok(()) };
    stack.submit(&fan_out("ours", 1, ""))?;
    wait_for_started_pods(&stack, 1)?;
    let ours = stack.api().get(&stack.pod_path(stack.pods()?[0].name()))?;
    let floor = floor::pod("floor", "uid", "floor", "floor[0]");
    let floor = stack.api().create(&format!("{}?dryRun=All", pods_path(stack.namespace())), &floor)?;

    let [ours, floor] = [ours, floor].map(|mut pod| {
        (pod["status"], pod["spec"]["schedulingGates"]) = Default::default();
        (pod["metadata"]["managedFields"], pod["metadata"]["resourceVersion"]) = Default::default();
        let mut fields = fields(&pod, "");
        fields.sort();
        fields
    });
    assert_eq!(ours, floor);
    Ok(())
}
