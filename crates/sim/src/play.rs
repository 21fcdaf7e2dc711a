//! Runs workflows for another program, which decides what their pods do. Each message is a line of JSON.
//!
//! A [`Request`] arrives on standard input. For each pod, `{"pod": MANIFEST}` goes out and an [`Outcome`]
//! comes back. `{"status": STATUS}` ends the run.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tiphys_engine::{Program, view};
use tiphys_model::pod::{Container, ContainerState, PodPhase, PodView};
use tiphys_model::{Phase, Picture, Run, RunId, RunSpec, Settings, Source, Time, exec};

use crate::kubelet::Script;
use crate::sim::{Options, Sim};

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
struct Outcome {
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
    let program = match Program::new(RunId(1), spec(request)) {
        Ok(program) => Arc::new(program),
        Err(problems) => {
            let problems: Vec<_> = problems.iter().map(ToString::to_string).collect();
            let message = format!("invalid spec: {}", problems.join("; "));
            let run = Run { phase: Phase::Failed, message, finished_at: Some(Time(0)), ..Run::default() };
            return view::status(None, &Picture { run, ..Picture::default() });
        }
    };
    let mut sim = Sim::new(Options { reload_always: request.reload, ..Options::default() });
    for map in request.definitions.iter().filter(|object| object["kind"] == "ConfigMap") {
        for (key, value) in map["data"].as_object().into_iter().flatten() {
            let place = format!("{}/{key}", text(&map["metadata"]["name"]));
            let lock = format!("{}/ConfigMap/{place}", program.namespace());
            sim.semaphores.extend(text(value).parse().map(|size| (lock, size)));
            sim.config_maps.insert(place, text(value).into());
        }
    }
    let (run, deadline) = (sim.start(program), sim.now + PATIENCE);
    loop {
        sim.run_while(deadline, |sim| !sim.phase(run).is_terminal() && sim.new_pod().is_none());
        match sim.new_pod() {
            Some(name) => sim.hand_over(&name),
            None => return sim.status(run),
        }
    }
}

fn spec(request: &Request) -> RunSpec {
    let mut source = Source { workflow: request.workflow.clone(), ..Source::default() };
    while let missing = tiphys_lang::missing(&source)
        && !missing.is_empty()
    {
        for wanted in missing {
            let is_wanted =
                |it: &&Value| it["kind"] == json!(wanted.kind) && it["metadata"]["name"] == wanted.name;
            let object = request.definitions.iter().find(is_wanted).cloned();
            source.library.push((wanted, object));
        }
    }
    let settings = Settings {
        shard_size: request.shard_size,
        artifact_repository: Some(request.artifact_repository.clone()),
        ..Settings::default()
    };
    RunSpec { generation: 0, source, settings }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Sim {
    /// A pod that may run, and has not been handed over.
    fn new_pod(&self) -> Option<String> {
        let is_new = |pod: &&PodView| !pod.gated && pod.phase == PodPhase::Pending && !pod.has_ended();
        self.kube.pods.values().map(|pod| &pod.view).find(is_new).map(|pod| pod.name.clone())
    }

    /// Takes a pod from the simulation's own kubelet, and plays the outcome that the caller gives it.
    fn hand_over(&mut self, name: &str) {
        let pod = self.kube.pods.get_mut(name).expect("the pod was just seen");
        println!("{}", json!({"pod": pod.manifest}));
        let outcome: Outcome = receive().expect("every pod gets an outcome");

        let mut idle = json!({"metadata": pod.manifest["metadata"]});
        idle["metadata"]["annotations"]["do"] = "pend".into();
        pod.script = Script::of(&idle, pod.view.attempt.as_ref().expect("our pods name their attempt"));
        let containers = pod.manifest["spec"]["containers"].as_array().into_iter().flatten();
        let containers = containers.map(|container| Container {
            name: text(&container["name"]).into(),
            ready: true,
            known_to_runtime: true,
            state: ContainerState::Running { started_at: Some(self.now) },
            ..Container::default()
        });
        let (containers, uid, now) = (containers.collect(), pod.view.uid.clone(), self.now);

        let is_instant = outcome.seconds == Some(0.0);
        self.change_pod(name, |pod| {
            (pod.phase, pod.start_time, pod.containers) = (PodPhase::Running, Some(now), containers);
            if is_instant {
                end(pod, &outcome, now);
            } else {
                (pod.node_name, pod.ip) = (Some(outcome.node.clone()), Some(outcome.ip.clone()));
            }
        });
        if let Some(seconds) = outcome.seconds.filter(|_| !is_instant) {
            let name = name.to_owned();
            self.after(Duration::from_secs_f64(seconds), move |sim| {
                let now = sim.now;
                if sim.kube.pods.get(&name).is_some_and(|pod| pod.view.uid == uid && !pod.view.has_ended()) {
                    sim.change_pod(&name, |pod| end(pod, &outcome, now));
                }
            });
        }
    }

    fn status(&self, id: RunId) -> Value {
        let row = &self.db.runs[&id];
        let root = self.db.shards.get(&row.open.root).map(|shard| shard.head());
        let run = Run {
            id,
            name: row.program.name().into(),
            namespace: row.program.namespace().into(),
            phase: row.phase,
            message: row.message.clone(),
            finished_at: row.finished_at,
            root: Some(row.open.root),
            ..Run::default()
        };
        let picture =
            Picture { run, root, summary: self.summary(id), rows: self.db.nodes(id), ..Picture::default() };
        view::status(Some(&row.program), &picture)
    }
}

/// The exit code and the message are those of `main`, or of every container if none has that name.
fn end(pod: &mut PodView, outcome: &Outcome, now: Time) {
    pod.phase = if outcome.exit_code == 0 { PodPhase::Succeeded } else { PodPhase::Failed };
    let has_main = pod.containers.iter().any(|container| container.name == exec::MAIN_CONTAINER);
    for container in &mut pod.containers {
        let counts = !has_main || container.name == exec::MAIN_CONTAINER;
        let exit_code = if counts { outcome.exit_code } else { 0 };
        container.ready = false;
        container.state = ContainerState::Terminated {
            exit_code,
            reason: Some(if exit_code == 0 { "Completed" } else { "Error" }.into()),
            message: outcome.message.clone().filter(|_| counts),
            started_at: pod.start_time,
            finished_at: Some(now),
        };
    }
}
