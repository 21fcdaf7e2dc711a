//! What a supervisor knows of its pod, and how a kubelet would write that.

use serde_json::{Value, json};
use tiphys_model::Time;

use super::container::{Event, Exit};
use crate::{POD_IP, list, text, timestamp};

const ID_PREFIX: &str = "process://";

pub struct Status {
    began: Time,
    /// The init containers, then the others.
    pub containers: Vec<Container>,
    /// It was stopped by its `activeDeadlineSeconds`, so it fails however its containers exit.
    pub timed_out: bool,
    pub ended: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Init,
    Sidecar,
    Main,
}

pub struct Container {
    name: String,
    pub role: Role,
    pub launched: bool,
    /// It has passed its startup probe, if it has one.
    pub started: bool,
    ready: bool,
    process: Option<(u32, Time)>,
    exit: Option<(Exit, Time)>,
}

/// A pod's containers in the order of [`Status::containers`].
pub fn containers(pod: &Value) -> impl Iterator<Item = (Role, &Value)> {
    let role = |spec: &Value| if spec["restartPolicy"] == "Always" { Role::Sidecar } else { Role::Init };
    let init = list(&pod["spec"]["initContainers"]).iter().map(move |spec| (role(spec), spec));
    init.chain(list(&pod["spec"]["containers"]).iter().map(|spec| (Role::Main, spec)))
}

impl Status {
    pub fn new(pod: &Value, now: Time) -> Self {
        let container = |(role, spec): (Role, &Value)| Container {
            name: text(&spec["name"]).into(),
            role,
            launched: false,
            started: false,
            ready: false,
            process: None,
            exit: None,
        };
        Self {
            began: now,
            containers: containers(pod).map(container).collect(),
            timed_out: false,
            ended: false,
        }
    }

    pub fn to_json(&self) -> Value {
        let of = |wanted: fn(Role) -> bool| self.containers.iter().filter(move |each| wanted(each.role));
        let mains = || of(|role| role == Role::Main);
        let succeeded = mains().all(|main| main.exit.is_some() && !main.has_failed());
        let phase = match self.ended {
            true if succeeded && !self.timed_out => "Succeeded",
            true => "Failed",
            false if mains().any(|main| main.process.is_some()) => "Running",
            false => "Pending",
        };
        let ready = of(|role| role != Role::Init).all(|each| each.ready && each.is_live());
        let mut status = json!({
            "phase": phase,
            "podIP": POD_IP,
            "hostIP": POD_IP,
            "startTime": timestamp(self.began),
            "conditions": [
                {"type": "PodScheduled", "status": "True"},
                {"type": "Ready", "status": if ready { "True" } else { "False" }},
            ],
            "initContainerStatuses": of(|role| role != Role::Main).map(Container::to_json).collect::<Value>(),
            "containerStatuses": mains().map(Container::to_json).collect::<Value>(),
        });
        if self.ended && self.timed_out {
            status["reason"] = "DeadlineExceeded".into();
            status["message"] = "Pod was active on the node longer than the specified deadline".into();
        }
        status
    }
}

impl Container {
    pub fn record(&mut self, event: Event, now: Time) {
        match event {
            Event::Running(group) => self.process = Some((group, now)),
            Event::Started => self.started = true,
            Event::Ready => self.ready = true,
            Event::Exited(exit) => self.exit = Some((exit, now)),
        }
    }

    pub fn is_live(&self) -> bool {
        self.launched && self.exit.is_none()
    }

    pub fn has_failed(&self) -> bool {
        self.exit.as_ref().is_some_and(|(exit, _)| exit.code != 0)
    }

    /// Its process group, while it runs.
    pub fn group(&self) -> Option<u32> {
        if self.is_live() { self.process.map(|(group, _)| group) } else { None }
    }

    fn to_json(&self) -> Value {
        let started_at = self.process.map(|(_, at)| timestamp(at));
        let state = match &self.exit {
            Some((exit, at)) => json!({"terminated": {
                "exitCode": exit.code,
                "reason": exit.reason,
                "message": exit.message,
                "startedAt": started_at,
                "finishedAt": timestamp(*at),
            }}),
            None if started_at.is_some() => json!({"running": {"startedAt": started_at}}),
            None => json!({"waiting": {"reason": "PodInitializing"}}),
        };
        json!({
            "name": self.name,
            "ready": self.ready && self.is_live(),
            "restartCount": 0,
            "containerID": self.process.map(|(group, _)| format!("{ID_PREFIX}{group}")),
            "state": state,
        })
    }
}

/// Fails a pod whose supervisor died, as a kubelet does when its runtime has lost the containers.
/// Returns the process groups that were last known to run.
pub fn mark_lost(status: &mut Value) -> Vec<u32> {
    status["phase"] = "Failed".into();
    let mut groups = Vec::new();
    for field in ["initContainerStatuses", "containerStatuses"] {
        for container in status[field].as_array_mut().into_iter().flatten() {
            if container["state"]["terminated"].is_object() {
                continue;
            }
            let group = text(&container["containerID"]).strip_prefix(ID_PREFIX);
            groups.extend(group.and_then(|group| group.parse::<u32>().ok()));
            container["state"] = json!({"terminated": {
                "exitCode": 255,
                "reason": "Unknown",
                "message": "the process that watched over the pod died",
                "startedAt": container["state"]["running"]["startedAt"],
                "finishedAt": timestamp(Time::now()),
            }});
        }
    }
    groups
}
