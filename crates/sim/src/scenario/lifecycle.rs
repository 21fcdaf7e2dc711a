//! Users who do anything to a few small Workflows, at any moment, while all else fails too.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use tiphys_model::mail::Reopen;
use tiphys_model::{Command, Halt, Path};

use crate::options::{Options, Sabotage};
use crate::rng::Rng;
use crate::sim::Sim;
use crate::user;
use crate::world::World;

const NAMES: [&str; 2] = ["a", "b"];
const ACTIONS: usize = 40;

/// The body of the entrypoint. The last is invalid.
const BODIES: [&str; 7] = [
    "steps: [[{name: ok, template: pod}]]",
    "steps: [[{name: bad, template: pod, arguments: {parameters: [{name: do, value: exit 1}]}}]]",
    "steps: [[{name: slow, template: pod, arguments: {parameters: [{name: do, value: sleep 8; exit 1}]}}]]",
    "steps: [[{name: each, template: pod, withItems: [sleep 1, sleep 6; linger 4, exit 1], \
     arguments: {parameters: [{name: do, value: '{{item}}'}]}}]]",
    "steps: [[{name: ask, template: gate}], [{name: after, template: pod}]]",
    "synchronization: {mutexes: [{name: m}]}, \
     steps: [[{name: held, template: pod, arguments: {parameters: [{name: do, value: sleep 3}]}}]]",
    "steps: [[{name: invalid, template: absent}]]",
];

fn spec(rng: &mut Rng) -> String {
    let (body, on_exit) = (rng.pick(&BODIES), rng.pick(&["", "", "onExit: pod"]));
    format!(
        "
entrypoint: main
{on_exit}
templates:
- {{name: main, {body}}}
- {{name: gate, suspend: {{}}}}
- name: pod
  inputs: {{parameters: [{{name: do, default: ''}}]}}
  metadata: {{annotations: {{do: '{{{{inputs.parameters.do}}}}'}}}}
  container: {{image: none, command: ['true']}}"
    )
}

fn act(world: &mut World, rng: &mut Rng) {
    let name = rng.pick(&NAMES);
    let runs: Vec<_> = world.database.runs.all().filter(|run| run.name == name).map(|run| run.id).collect();
    let retry = |restart| {
        let reopen = Reopen { failed: true, restart, ..Reopen::default() };
        Command::Retry { reopen, parameters: BTreeMap::new(), refresh_templates: false }
    };
    let create =
        |world: &mut World, rng: &mut Rng| _ = world.objects.create(user::manifest(name, &spec(rng)));
    match (rng.below(20), runs.last()) {
        (0..3, _) | (_, None) => create(world, rng),
        (3, _) => world.objects.delete(name),
        (4, _) => {
            world.objects.delete(name);
            create(world, rng);
        }
        (5, _) => {
            user::force_delete(world, name);
            if rng.percent(50) {
                create(world, rng);
            }
        }
        (6..9, _) => user::shut_down(world, name, rng.pick(&[Halt::Stop, Halt::Terminate])),
        (9, _) => user::edit_spec(world, name, json!({"suspend": rng.percent(50)})),
        // Any write makes the leader's copy stale.
        (10, _) => _ = world.objects.patch(name, &json!({"metadata": {"labels": {"edited": "yes"}}})),
        (11, _) => user::resume_all(world, rng.percent(50)),
        (12..15, _) => user::argo_retry(world, name),
        (15, Some(&run)) => _ = user::command(world, run, Command::Abandon),
        (16, Some(&run)) => _ = user::command(world, run, retry(vec![Path::root().child(0)])),
        // It may be in the archive.
        (17, _) => _ = user::command(world, rng.pick(&runs), retry(Vec::new())),
        (_, Some(&run)) => _ = user::command(world, run, retry(Vec::new())),
    }
}

/// The checker judges each write of an object. Once the users stop, every run must finish and show that,
/// every deleted Workflow must go, and every command must have had one answer. Returns how many runs there
/// were, and how many retries.
pub fn users_break_no_promise(seed: u64, sabotage: Option<Sabotage>) -> (usize, u32) {
    let mut rng = Rng(seed);
    let mut sim = Sim::new(Options {
        seed,
        shard_size: rng.pick(&[1, 500]),
        chaos: Duration::from_secs(rng.pick(&[0, 60, 200, 200])),
        parallelism: rng.pick(&[None, None, Some(1)]),
        sabotage,
        ..Options::default()
    });
    for _ in 0..ACTIONS {
        sim.act(|world| act(world, &mut rng));
        let most = rng.pick(&[10, 100, 3000, 20_000]);
        sim.pass(rng.millis(most));
    }
    sim.resume_for_ever();
    sim.settle();
    let runs = || sim.world().database.runs.all();
    (runs().count(), runs().map(|run| run.generation).sum())
}
