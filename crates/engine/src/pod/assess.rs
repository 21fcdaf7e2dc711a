//! What a pod's status means for its node. The pod's phase decides whether it has ended, and its
//! containers only explain why. `docs/pods.md` tables the verdicts on statuses from a real kubelet.

use tiphys_lang::plan::{Body, Template};
use tiphys_model::exec::{self, Report};
use tiphys_model::pod::{Condition, Container, ContainerState, PodPhase, PodView};
use tiphys_model::{Member, Phase, Signs, Time, Wait};

use super::build::list;
use super::{Collected, Ending, Verdict, outputs, task, usage};

/// The reasons, besides `OutOfcpu` and its like, for which a node refuses or sheds a pod.
const REFUSALS: [&str; 8] = [
    "Evicted",
    "NodeAffinity",
    "NodeShutdown",
    "Preempting",
    "Shutdown",
    "Terminated",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
];

/// Disruptions of a node that has fallen silent. It may have started the pod and never said so.
const NODE_LOSSES: [&str; 2] = ["DeletionByPodGC", "DeletionByTaintManager"];

/// Judges one sighting, and adds what it shows to `signs`.
pub fn assess(pod: &PodView, template: &Template, signs: &mut Signs) -> Verdict {
    if pod.gated && pod.has_ended() {
        return Verdict::NeverRan;
    }
    signs.started |= shows_a_start(pod);
    signs.interrupted |= deleted_while_running(pod);
    if !pod.has_ended() {
        return live(pod);
    }
    let ending = ending(pod, template, *signs);
    match refusal(pod).filter(|_| !signs.started) {
        Some(reason) => Verdict::TurnedAway { reason: reason.to_owned(), ending },
        None => Verdict::Ended(ending),
    }
}

/// A container that has ended.
struct Exit<'a> {
    name: &'a str,
    code: i32,
    reason: &'a str,
    message: &'a str,
    finished_at: Option<Time>,
}

impl<'a> Exit<'a> {
    fn of(container: &'a Container) -> Option<Self> {
        let ContainerState::Terminated { exit_code, reason, message, finished_at, .. } = &container.state
        else {
            return None;
        };
        Some(Self {
            name: &container.name,
            code: *exit_code,
            reason: reason.as_deref().unwrap_or("Error"),
            message: message.as_deref().unwrap_or_default(),
            finished_at: *finished_at,
        })
    }

    fn report(&self) -> Option<Report> {
        Report::from_message(self.message)?.ok()
    }

    fn is_by_signal(&self) -> bool {
        matches!(self.code, 137 | 143) && self.reason != "OOMKilled"
    }

    /// Argo's wording, which retry expressions match on.
    fn describe(&self) -> String {
        let detail = match self.report() {
            Some(report) => {
                [report.message, report.error].into_iter().flatten().collect::<Vec<_>>().join("; ")
            }
            None => self.message.trim().to_owned(),
        };
        join(&format!("{}: {} (exit code {})", self.name, self.reason, self.code), &detail)
    }
}

fn join(reason: &str, detail: &str) -> String {
    if reason.is_empty() || detail.is_empty() {
        format!("{reason}{detail}")
    } else {
        format!("{reason}: {detail}")
    }
}

fn explain(reason: Option<&String>, message: Option<&String>) -> String {
    join(reason.map_or("", String::as_str), message.map_or("", |message| message.trim()))
}

fn disruption(pod: &PodView) -> Option<&Condition> {
    pod.condition("DisruptionTarget").filter(|condition| condition.status)
}

fn node_is_lost(pod: &PodView) -> bool {
    pod.phase == PodPhase::Unknown
        || pod.reason.as_deref() == Some("NodeLost")
        || disruption(pod)
            .and_then(|each| each.reason.as_deref())
            .is_some_and(|reason| NODE_LOSSES.contains(&reason))
}

/// Whether any of the user's code may have run. Our own init container can safely run twice.
fn shows_a_start(pod: &PodView) -> bool {
    let ran = |container: &Container| match container.state {
        _ if container.known_to_runtime || container.restart_count > 0 => true,
        ContainerState::Waiting { .. } => false,
        ContainerState::Running { .. } => true,
        ContainerState::Terminated { started_at, .. } => started_at.is_some(),
    };
    let theirs = pod.init_containers.iter().filter(|container| container.name != exec::INIT_CONTAINER);
    matches!(pod.phase, PodPhase::Running | PodPhase::Succeeded) || theirs.chain(&pod.containers).any(ran)
}

fn deleted_while_running(pod: &PodView) -> bool {
    let Some(deletion) = pod.deletion else { return false };
    // Once the kubelet has confirmed a deletion the grace period is 0, and when it began is lost.
    let asked_at = Time::from_secs(deletion.at.as_secs().saturating_sub(deletion.grace_seconds));
    let outlived = |container| match Exit::of(container) {
        Some(exit) => exit.finished_at.is_some_and(|end| end > asked_at),
        None => !pod.has_ended(),
    };
    pod.containers.iter().any(outlived) || pod.containers.is_empty() && !pod.has_ended()
}

fn refusal(pod: &PodView) -> Option<&str> {
    if node_is_lost(pod) {
        return None;
    }
    let rejected = pod.message.as_deref().is_some_and(|message| message.starts_with("Pod was rejected"));
    match pod.reason.as_deref() {
        Some(reason) => {
            (rejected || reason.starts_with("OutOf") || REFUSALS.contains(&reason)).then_some(reason)
        }
        None => disruption(pod)?.reason.as_deref(),
    }
}

fn live(pod: &PodView) -> Verdict {
    let running = pod.phase != PodPhase::Pending;
    let (wait, message) = if node_is_lost(pod) {
        let node = pod.node_name.as_deref().unwrap_or_default();
        (
            Wait::Unreachable,
            format!("its node is unreachable or tainted, and has not confirmed its end: {node}"),
        )
    } else if pod.deletion.is_some() {
        (Wait::Draining, "the pod is being deleted".into())
    } else if pod.gated {
        (Wait::Creating, String::new())
    } else if pod.node_name.is_none() && !running {
        // The condition goes on saying that it is gated until a scheduler has looked at it.
        let is_news = |why: &&Condition| !why.status && why.reason.as_deref() != Some("SchedulingGated");
        let refused = pod.condition("PodScheduled").filter(is_news);
        (
            Wait::Scheduler,
            refused.map(|why| explain(why.reason.as_ref(), why.message.as_ref())).unwrap_or_default(),
        )
    } else if running {
        // A container that runs no more while the pod does is being restarted, or was lost.
        let stalled = pod.containers.iter().find_map(|container| obstacle(pod, container));
        stalled.unwrap_or((Wait::Running, String::new()))
    } else {
        let obstacle = pod.init_containers.iter().chain(&pod.containers).find_map(|each| obstacle(pod, each));
        obstacle.unwrap_or((Wait::Starting, String::new()))
    };
    let ready = wait == Wait::Running && pod.containers.iter().all(|container| container.ready);
    Verdict::Live { phase: if running { Phase::Running } else { Phase::Pending }, message, wait, ready }
}

/// Why a container of a live pod is not running, if the status says.
fn obstacle(pod: &PodView, container: &Container) -> Option<(Wait, String)> {
    let ContainerState::Waiting { reason, message } = &container.state else {
        let failing = Exit::of(container).filter(|exit| exit.code != 0 && container.restart_count > 0)?;
        return Some((Wait::Starting, failing.describe()));
    };
    let message = match reason.as_deref()? {
        "PodInitializing" => return None,
        reason if reason.contains("Image") => {
            return Some((Wait::ImagePull, explain(Some(&reason.into()), message.as_ref())));
        }
        "ContainerCreating" if container.restart_count > 0 => {
            format!("the runtime has lost container {}", container.name)
        }
        "ContainerCreating"
            if pod.condition("PodReadyToStartContainers").is_some_and(|ready| !ready.status) =>
        {
            "ContainerCreating: waiting for volumes and the network; the pod's events say which".into()
        }
        _ => explain(reason.as_ref(), message.as_ref()),
    };
    Some((Wait::Starting, message))
}

fn ending(pod: &PodView, template: &Template, signs: Signs) -> Ending {
    let main =
        pod.containers.iter().find(|container| container.name == exec::MAIN_CONTAINER).and_then(Exit::of);
    let mut report = main.as_ref().and_then(Exit::report);
    let culprit = culprit(pod, template);

    let failed = pod.phase != PodPhase::Succeeded;
    let deleted = signs.interrupted
        || pod.deletion.is_some() && failed && culprit.as_ref().is_none_or(Exit::is_by_signal);
    let interrupted = deleted || disruption(pod).is_some();
    let status = pod.message.as_deref().or(pod.reason.as_deref()).map(str::trim).filter(|_| failed);
    let (phase, message) = if let Some(status) = status.filter(|status| !status.is_empty()) {
        (Phase::Failed, status.to_owned())
    } else if interrupted {
        let cause = disruption(pod).map(|cause| explain(cause.reason.as_ref(), cause.message.as_ref()));
        (Phase::Error, join("pod deleted", &cause.unwrap_or_default()))
    } else if failed {
        culprit.map_or_else(
            || (Phase::Error, "the pod failed, and gave no reason".into()),
            |exit| blame(&exit, template),
        )
    } else {
        success(main.as_ref(), report.as_mut(), template)
    };

    let exit_code = match &report {
        _ if matches!(template.body, Body::Http) => None,
        Some(report) if report.command_succeeded => Some(0),
        _ => main.map(|main| main.code),
    };
    let outputs = match report {
        Some(report) if report.uploaded => Collected::Uploaded,
        Some(report) if !report.outputs.is_empty() => Collected::Inline(report.outputs),
        _ => Collected::Nothing,
    };
    let ends =
        pod.init_containers.iter().chain(&pod.containers).filter_map(|each| Exit::of(each)?.finished_at);
    let is_set = matches!(template.body, Body::ContainerSet);
    Ending {
        phase,
        message,
        exit_code,
        finished_at: ends.max().filter(|end| end.0 > 0),
        interrupted,
        outputs,
        resources: usage::resources(pod, template),
        members: pod.containers.iter().filter(|_| is_set).map(member).collect(),
    }
}

/// The container that failed the pod. Sidecars are killed as a matter of course, and the members of
/// a containerSet that never ran exit with the executor's code.
fn culprit<'a>(pod: &'a PodView, template: &Template) -> Option<Exit<'a>> {
    let is_sidecar =
        |name: &str| list(&template.raw["sidecars"]).iter().any(|sidecar| sidecar["name"] == name);
    let exits = pod.init_containers.iter().chain(&pod.containers).filter_map(Exit::of);
    exits
        .filter(|exit| exit.code != 0)
        .min_by_key(|exit| (is_sidecar(exit.name), exit.code == i32::from(exec::EXECUTOR_ERROR)))
}

fn blame(exit: &Exit, template: &Template) -> (Phase, String) {
    let is_step = matches!(template.body, Body::Http | Body::Resource | Body::Data);
    match exit.report() {
        Some(Report { error: Some(error), .. }) if exit.code == i32::from(exec::EXECUTOR_ERROR) => {
            (Phase::Error, error)
        }
        Some(Report { message: Some(message), .. }) if is_step => (Phase::Failed, message),
        _ if exit.name == exec::INIT_CONTAINER => (Phase::Error, exit.describe()),
        _ => (Phase::Failed, exit.describe()),
    }
}

/// The verdict on a pod that Kubernetes calls Succeeded and nothing disturbed.
fn success(main: Option<&Exit>, report: Option<&mut Report>, template: &Template) -> (Phase, String) {
    let outputs = &template.outputs;
    let owes_report = outputs.parameters.iter().any(task::comes_from_pod) || !outputs.artifacts.is_empty();
    let was_cut =
        main.is_some_and(|main| Report::from_message(main.message).is_some_and(|read| read.is_err()));
    if template.daemon {
        (Phase::Failed, "the daemon exited by itself".into())
    } else if was_cut {
        (
            Phase::Error,
            "the step's outputs were cut short: the pod has too many containers for its termination message"
                .into(),
        )
    } else if owes_report && report.is_none() {
        (
            Phase::Error,
            "the pod succeeded, and its termination message does not hold the step's outputs".into(),
        )
    } else if let Some(Err(message)) = report.map(outputs::settle) {
        (Phase::Failed, message)
    } else if main.is_some_and(|main| main.reason == "OOMKilled") {
        (Phase::Succeeded, "a process in main was OOMKilled, and the container still exited 0".into())
    } else {
        (Phase::Succeeded, String::new())
    }
}

fn member(container: &Container) -> Member {
    let name = container.name.clone();
    let (Some(exit), ContainerState::Terminated { started_at, .. }) = (Exit::of(container), &container.state)
    else {
        return Member {
            name,
            phase: Phase::Failed,
            message: "the pod ended first".into(),
            ..Member::default()
        };
    };
    let (phase, message) = match exit.code {
        0 => (Phase::Succeeded, String::new()),
        code if code == i32::from(exec::EXECUTOR_ERROR) => (Phase::Error, exit.describe()),
        _ => (Phase::Failed, exit.describe()),
    };
    Member {
        name,
        phase,
        message,
        started_at: started_at.filter(|at| at.0 > 0),
        finished_at: exit.finished_at,
    }
}
