//! The scheduler and the kubelet. A pod does what its annotation `do` says, in commands split by `;`.
//!
//! | Command | Effect |
//! |---|---|
//! | `sleep N`, `exit N`, `echo TEXT`, `set NAME VALUE` | as in a shell; `set` gives an output parameter |
//! | `flaky` | exits 1 until the run is retried |
//! | `chance N` | exits 1 for N in 100 of all node names, until the run is retried |
//! | `serve` | runs, ready, until it is killed |
//! | `linger N` | takes N seconds to die |
//! | `pend`, `deny`, `evict`, `vanish` | is never scheduled; is refused; is evicted as it ends; loses its node |
//! | `reject N` | is turned away by its node the first N times |
//! | `wipe` | runs, and is then turned away by a restarted kubelet, which leaves no sign of that run |
//! | `proxy` | has a container injected, which runs until it is killed and then exits 1 |
//! | `holds KEY=N` | tells the checker that at most N such pods may be live at once |

use std::time::Duration;

use serde_json::Value;
use tiphys_model::pod::{Attempt, Container, ContainerState, PodPhase, PodView};
use tiphys_model::{Parameter, Time, Values, exec, labels};

use crate::rng::Rng;
use crate::sim::Sim;

#[derive(Clone, Debug, Default)]
pub struct Script {
    pub node_name: String,
    pub holds: Vec<(String, usize)>,
    pub denied: bool,
    pub has_proxy: bool,
    duration: Duration,
    linger: Duration,
    exit_code: i32,
    outputs: Values,
    serves: bool,
    pends: bool,
    evicted: bool,
    vanishes: bool,
    rejected: bool,
    wiped: bool,
}

impl Script {
    pub fn of(manifest: &Value, attempt: &Attempt) -> Self {
        let annotation = |name: &str| manifest["metadata"]["annotations"][name].as_str().unwrap_or_default();
        let mut script = Self { node_name: annotation(labels::NODE_NAME).into(), ..Self::default() };
        for command in annotation("do").split(';').map(str::trim).filter(|command| !command.is_empty()) {
            let (verb, rest) = command.split_once(' ').unwrap_or((command, ""));
            let number = || rest.parse::<u32>().unwrap_or_else(|_| panic!("'{command}' needs a number"));
            let first_try = attempt.generation == 0;
            match verb {
                "sleep" => script.duration = Duration::from_secs(number().into()),
                "exit" => script.exit_code = number() as i32,
                "echo" => script.outputs.result = Some(rest.into()),
                "set" => {
                    script.outputs.parameters.extend(rest.split_once(' ').map(|(n, v)| Parameter::new(n, v)))
                }
                "flaky" => script.exit_code = first_try.into(),
                "chance" => {
                    script.exit_code =
                        (first_try && Rng::of(&script.node_name).percent(number() as usize)).into()
                }
                "serve" => script.serves = true,
                "linger" => script.linger = Duration::from_secs(number().into()),
                "pend" => script.pends = true,
                "deny" => script.denied = true,
                "evict" => script.evicted = true,
                "vanish" => script.vanishes = true,
                "reject" => script.rejected = attempt.incarnation < number(),
                "wipe" => script.wiped = true,
                "proxy" => script.has_proxy = true,
                "holds" => script
                    .holds
                    .extend(rest.rsplit_once('=').and_then(|(k, n)| Some((k.into(), n.parse().ok()?)))),
                _ => panic!("a pod cannot '{command}'"),
            }
        }
        script
    }
}

fn running(name: &str, now: Time) -> Container {
    let state = ContainerState::Running { started_at: Some(now) };
    Container { name: name.into(), ready: true, known_to_runtime: true, state, ..Container::default() }
}

/// Ends a container if it still runs, and the pod with the last of them.
fn exit(pod: &mut PodView, index: usize, exit_code: i32, message: Option<String>, now: Time) {
    let is_running = |container: &Container| matches!(container.state, ContainerState::Running { .. });
    let Some(container) = pod.containers.get_mut(index).filter(|container| is_running(container)) else {
        return;
    };
    let reason = Some(if exit_code == 0 { "Completed" } else { "Error" }.into());
    let (started_at, finished_at) = (pod.start_time, Some(Time::from_secs(now.as_secs())));
    container.state = ContainerState::Terminated { exit_code, reason, message, started_at, finished_at };
    container.ready = false;
    if !pod.containers.iter().any(is_running) {
        let succeeded =
            |each: &Container| matches!(each.state, ContainerState::Terminated { exit_code: 0, .. });
        pod.phase = if pod.containers.iter().all(succeeded) { PodPhase::Succeeded } else { PodPhase::Failed };
    }
}

fn kill(pod: &mut PodView, now: Time) {
    exit(pod, 0, 143, None, now);
    exit(pod, 1, 1, None, now);
    pod.phase = PodPhase::Failed;
}

fn reject(pod: &mut PodView) {
    (pod.phase, pod.reason, pod.containers) = (PodPhase::Failed, Some("Evicted".into()), Vec::new());
    pod.message = Some("Pod was rejected: The node had condition: [DiskPressure]. ".into());
}

impl Sim {
    /// Does something to a pod later, unless it has ended or gone by then.
    fn later_for_pod(
        &mut self,
        name: &str,
        delay: Duration,
        act: impl FnOnce(&mut Self, &str, Script) + 'static,
    ) {
        let Some(uid) = self.kube.pods.get(name).map(|pod| pod.view.uid.clone()) else { return };
        let name = name.to_owned();
        self.after(delay, move |sim| {
            if let Some(pod) =
                sim.kube.pods.get(&name).filter(|pod| pod.view.uid == uid && !pod.view.has_ended())
            {
                act(sim, &name, pod.script.clone());
            }
        });
    }

    pub(crate) fn schedule_pod(&mut self, name: &str) {
        let delay = self.rng.millis(50);
        self.later_for_pod(name, delay, |sim, name, script| {
            if script.pends {
                return;
            }
            let (now, host) = (sim.now, format!("node-{}", sim.kube.log.len()));
            sim.change_pod(name, |pod| {
                pod.node_name = Some(host);
                if script.rejected {
                    reject(pod);
                } else {
                    (pod.phase, pod.start_time) = (PodPhase::Running, Some(now));
                    pod.containers = vec![running(exec::MAIN_CONTAINER, now)];
                    pod.containers.extend(script.has_proxy.then(|| running("proxy", now)));
                }
            });
            if script.vanishes {
                sim.change_pod(name, |pod| pod.phase = PodPhase::Unknown);
            } else if !script.serves {
                let duration = script.duration + sim.rng.millis(50);
                sim.later_for_pod(name, duration, Self::finish_pod);
            }
        });
    }

    fn finish_pod(&mut self, name: &str, script: Script) {
        let (now, message) =
            (self.now, exec::simulated_message(&self.kube.pods[name].manifest, None, &script.outputs));
        self.change_pod(name, |pod| {
            exit(pod, 0, if script.evicted { 137 } else { script.exit_code }, message, now);
            if script.wiped {
                reject(pod);
            } else if script.evicted {
                kill(pod, now);
                (pod.reason, pod.message) =
                    (Some("Evicted".into()), Some("The node was low on resource: memory.".into()));
            }
        });
    }

    pub(crate) fn kill_pod(&mut self, name: &str, delay: Duration) {
        let Some(script) = self.kube.pods.get(name).map(|pod| &pod.script).filter(|script| !script.vanishes)
        else {
            return;
        };
        let delay = delay + script.linger + self.rng.millis(50);
        self.later_for_pod(name, delay, |sim, name, _| {
            let now = sim.now;
            sim.change_pod(name, |pod| {
                kill(pod, now);
                if pod.deadline_seconds == Some(PodView::EXPIRED) {
                    pod.reason = Some("DeadlineExceeded".into());
                    pod.message =
                        Some("Pod was active on the node longer than the specified deadline".into());
                }
            });
        });
    }
}
