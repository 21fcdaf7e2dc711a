//! What the scheduler, the kubelet and the executor make of a pod's status.

use std::time::Duration;

use serde_json::Value;
use tiphys_model::pod::{Container, ContainerState, PodPhase, PodView};
use tiphys_model::{Time, exec};

use super::script::Script;

const PROXY: &str = "proxy";
const START_ERROR: &str = "StartError";

#[derive(Clone, Copy)]
pub enum Transition {
    Start,
    LoseNode,
    /// The container with this index ends, with this code.
    Exit(usize, i32),
    /// It has been deleted.
    Kill,
    /// Its `activeDeadlineSeconds` have passed.
    Expire,
}

/// Returns the transitions that follow, each with its delay. `host` is where the pod goes if it starts.
pub fn apply(
    transition: Transition,
    pod: &mut PodView,
    script: &Script,
    manifest: &Value,
    host: String,
    now: Time,
) -> Vec<(Duration, Transition)> {
    match transition {
        Transition::Start => {
            pod.node_name = Some(host);
            return start(pod, script, now);
        }
        Transition::LoseNode => pod.phase = PodPhase::Unknown,
        Transition::Exit(index, code) => {
            let is_main = pod.containers[index].name == exec::MAIN_CONTAINER;
            let message =
                if is_main { exec::simulated_message(manifest, None, &script.outputs) } else { None };
            exit(pod, index, if script.evicted { 137 } else { code }, message, now);
            if script.wiped {
                reject(pod);
            } else if script.evicted {
                kill(pod, now);
                pod.reason = Some("Evicted".into());
                pod.message = Some("The node was low on resource: memory.".into());
            }
            return unblocked(pod, script, index);
        }
        Transition::Kill => kill(pod, now),
        Transition::Expire => {
            kill(pod, now);
            pod.reason = Some("DeadlineExceeded".into());
            pod.message = Some("Pod was active on the node longer than the specified deadline".into());
        }
    }
    Vec::new()
}

pub fn running(name: &str, now: Time) -> Container {
    let state = ContainerState::Running { started_at: Some(now) };
    Container { name: name.into(), ready: true, known_to_runtime: true, state, ..Container::default() }
}

fn start(pod: &mut PodView, script: &Script, now: Time) -> Vec<(Duration, Transition)> {
    if script.rejected {
        reject(pod);
        return Vec::new();
    }
    pod.phase = if script.is_unreported { PodPhase::Pending } else { PodPhase::Running };
    pod.start_time = Some(now);
    let own =
        script.containers.iter().map(|(name, _)| Container { ready: !script.unready, ..running(name, now) });
    pod.containers = own.chain(script.has_proxy.then(|| running(PROXY, now))).collect();
    if script.vanishes {
        return vec![(Duration::ZERO, Transition::LoseNode)];
    }
    let deadline = pod.deadline_seconds.map(|seconds| Duration::from_secs(seconds as u64) + script.linger);
    let mut next = Vec::from_iter(deadline.map(|delay| (delay, Transition::Expire)));
    for (index, (name, after)) in script.containers.iter().enumerate() {
        if script.unstartable.as_ref() == Some(name) {
            exit(pod, index, 128, Some("failed to create containerd task".into()), now);
        } else if after.is_empty() && !script.serves {
            next.push((
                script.duration,
                Transition::Exit(index, if index == 0 { script.exit_code } else { 0 }),
            ));
        }
    }
    next
}

/// The members of a containerSet that waited only for the one that has just `ended`. Their executors
/// hear nothing of a member that could not start, since no executor ran in it.
fn unblocked(pod: &PodView, script: &Script, ended: usize) -> Vec<(Duration, Transition)> {
    let code = |name: &String| match &pod.containers.iter().find(|each| each.name == *name)?.state {
        ContainerState::Terminated { exit_code, reason, .. } if reason.as_deref() != Some(START_ERROR) => {
            Some(*exit_code)
        }
        _ => None,
    };
    let waiting = script
        .containers
        .iter()
        .enumerate()
        .filter(|(_, (_, after))| after.contains(&script.containers[ended].0));
    let next = waiting.filter_map(|(index, (_, after))| {
        match after.iter().map(code).find(|code| *code != Some(0)) {
            None => Some((script.duration, Transition::Exit(index, 0))),
            Some(Some(_)) => Some((Duration::ZERO, Transition::Exit(index, exec::EXECUTOR_ERROR.into()))),
            Some(None) => None,
        }
    });
    next.collect()
}

/// Ends a container if it still runs, and the pod with the last of them.
fn exit(pod: &mut PodView, index: usize, exit_code: i32, message: Option<String>, now: Time) {
    let is_running = |container: &Container| matches!(container.state, ContainerState::Running { .. });
    let container = &mut pod.containers[index];
    if !is_running(container) {
        return;
    }
    let reason = match exit_code {
        0 => "Completed",
        128 => START_ERROR,
        _ => "Error",
    };
    let (reason, started_at, finished_at) =
        (Some(reason.into()), pod.start_time, Some(Time::from_secs(now.as_secs())));
    container.state = ContainerState::Terminated { exit_code, reason, message, started_at, finished_at };
    container.ready = false;
    if !pod.containers.iter().any(is_running) {
        pod.phase =
            if pod.containers.iter().all(has_succeeded) { PodPhase::Succeeded } else { PodPhase::Failed };
    }
}

pub fn has_succeeded(container: &Container) -> bool {
    matches!(container.state, ContainerState::Terminated { exit_code: 0, .. })
}

pub fn has_exited(container: &Container) -> bool {
    matches!(container.state, ContainerState::Terminated { .. })
}

/// Shows what the process in the first container has written, if it has ended.
pub fn read_message(pod: &mut PodView, written: Option<String>) {
    if let Some(ContainerState::Terminated { message, .. }) =
        pod.containers.first_mut().map(|it| &mut it.state)
        && written.is_some()
    {
        *message = written;
    }
}

pub fn kill(pod: &mut PodView, now: Time) {
    for index in 0..pod.containers.len() {
        exit(pod, index, if pod.containers[index].name == PROXY { 1 } else { 143 }, None, now);
    }
    pod.phase = PodPhase::Failed;
}

fn reject(pod: &mut PodView) {
    (pod.phase, pod.reason, pod.containers) = (PodPhase::Failed, Some("Evicted".into()), Vec::new());
    pod.message = Some("Pod was rejected: The node had condition: [DiskPressure]. ".into());
}
