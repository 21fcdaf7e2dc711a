//! Runs workflows for another program, which decides what their pods do. Each message is a line of JSON.
//!
//! A [`Request`] arrives on standard input. For each pod, `{"pod": MANIFEST}` goes out and a [`PodBehaviour`]
//! comes back. `{"status": STATUS}` ends the run.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tiphys_engine::view;
use tiphys_model::json::list;
use tiphys_model::pod::{ContainerState, PodPhase, PodView};
use tiphys_model::{Picture, RunId, Time, exec};

use crate::cluster::{Pod, kubelet};
use crate::{Options, Sim};

/// Of simulated time. A run that takes longer is reported as it stands.
const PATIENCE: Duration = Duration::from_secs(900);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    workflow: Value,
    /// The templates and ConfigMaps that exist.
    definitions: Vec<Value>,
    artifact_repository: Value,
    shard_size: u32,
    /// [`Options::reload_always`].
    reload: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodBehaviour {
    /// How long it runs. With none, until it is killed. An instant pod gets no node.
    seconds: Option<f64>,
    node: String,
    ip: String,
    exit_code: i32,
    message: Option<String>,
}

/// Returns at the end of the input.
///
/// # Panics
///
/// If a message is unreadable, or the run breaks a promise.
pub fn serve() {
    while let Some(request) = receive() {
        let status = play(&request);
        println!("{}", json!({"status": status}));
    }
}

fn receive<T: DeserializeOwned>() -> Option<T> {
    let line = std::io::stdin().lines().next()?.ok()?;
    Some(serde_json::from_str(&line).expect("messages follow the protocol"))
}

fn play(request: &Request) -> Value {
    let mut sim = Sim::new(Options {
        shard_size: request.shard_size,
        artifact_repository: Some(request.artifact_repository.clone()),
        reload_always: request.reload,
        ..Options::default()
    });
    sim.act(|world| request.definitions.iter().for_each(|object| world.objects.define(object.clone())));
    let namespace = text(&request.workflow["metadata"]["namespace"]);
    for map in request.definitions.iter().filter(|object| object["kind"] == "ConfigMap") {
        for (key, value) in map["data"].as_object().into_iter().flatten() {
            let name = text(&map["metadata"]["name"]);
            if let Ok(size) = text(value).parse() {
                sim.set_semaphore(&format!("{namespace}/ConfigMap/{name}/{key}"), size);
            }
            sim.set_config_map(name, key, text(value));
        }
    }
    let (run, deadline) = (sim.create(request.workflow.clone()), sim.world().now() + PATIENCE);
    loop {
        sim.run_while(deadline, |sim| !sim.phase(run).is_terminal() && new_pod(sim).is_none());
        match new_pod(&sim).cloned() {
            Some(pod) => hand_over(&mut sim, pod),
            None => return status(&sim, run),
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A pod that may run, and has not been handed over.
fn new_pod(sim: &Sim) -> Option<&Pod> {
    let is_new = |pod: &PodView| !pod.gated && pod.phase == PodPhase::Pending && !pod.has_ended();
    sim.world().cluster.pods().find(|pod| is_new(&pod.view))
}

/// Takes a pod from the simulation's own kubelet, and has it do what the caller says.
fn hand_over(sim: &mut Sim, Pod { view: PodView { name, uid, .. }, manifest, .. }: Pod) {
    println!("{}", json!({"pod": *manifest}));
    let behaviour: PodBehaviour = receive().expect("every pod gets an answer");

    let (now, is_instant) = (sim.world().now(), behaviour.seconds == Some(0.0));
    let containers = list(&manifest["spec"]["containers"]).iter();
    let containers = containers.map(|container| kubelet::running(text(&container["name"]), now)).collect();
    sim.change_cluster(|cluster| {
        cluster.take_over(&name);
        cluster.change(&name, |pod| {
            (pod.phase, pod.start_time, pod.containers) = (PodPhase::Running, Some(now), containers);
            if is_instant {
                end(pod, &behaviour, now);
            } else {
                (pod.node_name, pod.ip) = (Some(behaviour.node.clone()), Some(behaviour.ip.clone()));
            }
        });
    });
    if !is_instant && let Some(seconds) = behaviour.seconds {
        sim.change_cluster_after(Duration::from_secs_f64(seconds), move |cluster, now| {
            if cluster.pod(&name).is_some_and(|pod| pod.view.uid == uid && !pod.view.has_ended()) {
                cluster.change(&name, |pod| end(pod, &behaviour, now));
            }
        });
    }
}

/// With all nodes, also of a run that has not finished.
fn status(sim: &Sim, id: RunId) -> Value {
    let database = &sim.world().database;
    let run = database.run(id);
    let picture = Picture { rows: database.nodes(id), ..database.picture(run) };
    view::status(run.root.is_some().then(|| &**database.runs.program(id)), &picture)
}

/// The exit code and the message are those of `main`, or of every container if none has that name.
fn end(pod: &mut PodView, behaviour: &PodBehaviour, now: Time) {
    pod.phase = if behaviour.exit_code == 0 { PodPhase::Succeeded } else { PodPhase::Failed };
    let has_main = pod.containers.iter().any(|container| container.name == exec::MAIN_CONTAINER);
    for container in &mut pod.containers {
        let counts = !has_main || container.name == exec::MAIN_CONTAINER;
        let exit_code = if counts { behaviour.exit_code } else { 0 };
        container.ready = false;
        container.state = ContainerState::Terminated {
            exit_code,
            reason: Some(if exit_code == 0 { "Completed" } else { "Error" }.into()),
            message: if counts { behaviour.message.clone() } else { None },
            started_at: pod.start_time,
            finished_at: Some(now),
        };
    }
}
