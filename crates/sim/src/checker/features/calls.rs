//! How a call ends: its drain, its pod's verdict, its cache entry and its hooks.

use tiphys_model::{Halt, Node, Phase, Role, Stage, State, Values};

use super::record::{NodeChange, Record};
use super::{Feature, Seen};
use crate::database::Database;

pub fn check_end(record: &Record, change: &NodeChange, seen: &mut Seen) {
    let Node { name, phase, message, .. } = change.node;
    let node = change.node;
    // No generated workflow has a mistake in it.
    assert_ne!(*phase, Phase::Error, "P3: {name}: {message}");
    // A group or a loop leaves its daemons running.
    if change.became(|node| node.stage == Stage::Done)
        && !matches!(node.state, State::Group | State::Fanout(_))
    {
        let live = record.live_under(&node.path).next();
        assert_eq!(live.map(|node| &node.name), None, "{name} has ended before a pod of its own");
    }
    let is_hit = node.data.memo.as_ref().is_some_and(|memo| memo.hit);
    if node.attempt().is_none()
        || !change.has_ended()
        || is_hit
        || record.template(node).is_some_and(|template| template.daemon)
    {
        return;
    }
    let has_succeeded = record.has_pod_succeeded(node);
    assert!(has_succeeded || *phase != Phase::Succeeded, "{name} has succeeded, and its pod has not");
    let Some(ran) = record.pod(node) else { return };
    // A pod that ends as it is being killed may count either way, and so may one that a mesh has kept
    // until a deadline in the same second.
    let is_cut_short =
        node.halt.is_some_and(Halt::kills) || message == "timeout" || message.contains("specified deadline");
    assert!(
        !has_succeeded || is_cut_short || *phase == Phase::Succeeded,
        "P3: {name}'s pod succeeded: {message}"
    );
    if ran.script.containers.len() > 1 && !is_cut_short && node.pod().is_some_and(|pod| pod.host.is_some()) {
        assert_eq!(node.data.members.len(), ran.script.containers.len(), "{name} has lost members");
        seen.insert(Feature::ContainerSet);
        if ran.script.unstartable.is_some() && message.contains("StartError") {
            seen.insert(Feature::UnstartableMember);
        }
    }
}

/// A hit has outputs that were saved under its key, and runs no pod. A success saves its own.
pub fn check_memo(database: &Database, change: &NodeChange, seen: &mut Seen) {
    let node = change.node;
    let Some(memo) = &node.data.memo else { return };
    if !change.became(|node| node.phase == Phase::Succeeded && node.stage >= Stage::Hooks) {
        return;
    }
    let values =
        |of: &Values| Vec::from_iter(of.parameters.iter().map(|it| (it.name.clone(), it.value.clone())));
    let is_same = |saved: &Values| values(saved) == values(&node.data.outputs);
    let is_saved = database.cached(&memo.cache_name, &memo.key).iter().any(|entry| is_same(&entry.outputs));
    assert!(is_saved, "the outputs of {} were never in the cache: {memo:?}", node.name);
    assert!(
        !memo.hit || node.attempt().is_none_or(|it| !it.stage.is_under_way() && it.pod.uid.is_none()),
        "{} is a hit, and has a pod",
        node.name
    );
    seen.insert(if memo.hit { Feature::MemoHit } else { Feature::MemoSaved });
}

/// The generator names a lifecycle hook for the phase on which it fires. That its pod runs at most once
/// is P2.
pub fn check_hooks(record: &Record, node: &Node, seen: &mut Seen) {
    // A loop of steps has its hooks on each item, and a loop of tasks on the group.
    let has_hooks = match (node.role, &node.state) {
        (_, state) if !state.has_body() => false,
        (Role::Step, State::Fanout(_)) => false,
        (Role::Item, _) => record.parent(node).is_some_and(|fanout| fanout.role == Role::Step),
        (role, _) => matches!(role, Role::Step | Role::Task),
    };
    let (Some(site), true) = (node.site, has_hooks) else { return };
    for (index, hook) in (0..).zip(&record.plan()[site].hooks) {
        let (phase, has_fired) =
            (&record.plan()[hook.site].name, record.node(&node.path.hook(index)).is_some());
        if phase == "running" {
            seen.extend(has_fired.then_some(Feature::HookOnRunning));
        } else if !node.halt.is_some_and(Halt::kills) {
            let is_due = node.phase.as_str().eq_ignore_ascii_case(phase);
            assert_eq!(has_fired, is_due, "the hook '{phase}' of {}, which is {}", node.name, node.phase);
            seen.extend(has_fired.then_some(Feature::HookOnEnd));
        }
    }
}
