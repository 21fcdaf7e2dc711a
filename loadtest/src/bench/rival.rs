//! Whatever runs the pods when Tiphys does not.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::meter::{self, Meter};
use super::{Contender, Options};
use crate::argo::{self, Controller};
use crate::checker::Progress;
use crate::control_plane::CONTENDER;
use crate::floor::{self, DEFAULT_PARALLELISM, Floor};
use crate::objects::WORKFLOW_LABEL;
use crate::process::{Process, START_TIMEOUT};
use crate::stack::Stack;

/// The name of a rival's own process among the costs.
pub const RIVAL: &str = "controller";

/// A controller that has used no CPU to speak of for this long has started.
const SETTLING: Duration = Duration::from_secs(3);

pub(super) enum Rival {
    /// It starts once the Workflows exist.
    Floor(Option<Floor>),
    /// An Indexed Job stands in for the Workflow, which is given the Job's outcome.
    Job(Process),
    Argo(Controller),
}

impl Rival {
    /// Returns when it is ready for work.
    pub fn start(options: &Options, stack: &Stack) -> Result<Option<Self>> {
        let argo = |settings| {
            let program = options.argo.as_ref().context("Argo's controller is not named")?;
            Controller::start(program, stack.control_plane(), stack.namespace(), stack.logs(), &settings)
        };
        let mut rival = match options.contender {
            Contender::Tiphys | Contender::Simulated => return Ok(None),
            Contender::Floor => Self::Floor(None),
            Contender::Job => Self::Job(stack.control_plane().start_controllers(&["job"])?),
            Contender::Argo => Self::Argo(argo(argo::Options::default())?),
            Contender::TunedArgo => Self::Argo(argo(argo::Options {
                requeue: Duration::from_millis(options.argo_requeue),
                qps: options.qps,
                node_events: false,
                workflow_events: true,
                cleanup_workers: 32,
                offload: Some(stack.postgres().address()),
            })?),
        };
        if let Some(id) = rival.process_id() {
            let began = Instant::now();
            loop {
                let before = meter::cpu_seconds(id);
                sleep(SETTLING);
                rival.health()?;
                if meter::cpu_seconds(id) - before < 0.03 {
                    break;
                }
                ensure!(began.elapsed() < START_TIMEOUT, "the controller is never idle");
            }
        }
        Ok(Some(rival))
    }

    /// Comes right after the Workflows are created.
    pub fn begin(&mut self, options: &Options, stack: &Stack) -> Result<()> {
        let pods = options.pods.get();
        let parallelism = options.parallelism.map(Into::into).or(options.holds_pods().then_some(pods));
        let workflows = options.shape.workflows(pods);
        match self {
            Self::Floor(floor) => {
                let (stages, delete_pods) = (options.shape.stages(pods), options.pod_gc.is_some());
                let plan = floor::Plan { workflows, stages, parallelism, delete_pods, flaw: options.flaw };
                *floor = Some(Floor::start(stack.control_plane().api(CONTENDER)?, stack.namespace(), plan));
            }
            Self::Job(_) => {
                let container = json!({"name": "main", "image": "busybox", "command": ["true"]});
                let template = json!({
                    "metadata": {"labels": {WORKFLOW_LABEL: workflows[0]}},
                    "spec": {"restartPolicy": "Never", "containers": [container]},
                });
                let spec = json!({
                    "completionMode": "Indexed",
                    "completions": pods,
                    "parallelism": parallelism.unwrap_or(DEFAULT_PARALLELISM),
                    "template": template,
                });
                stack
                    .api()
                    .create(&jobs_path(stack), &json!({"metadata": {"name": "load"}, "spec": spec}))?;
            }
            Self::Argo(_) => {}
        }
        Ok(())
    }

    /// Passes on a Job's outcome, once it has one.
    pub fn attend(&self, options: &Options, stack: &Stack, progress: &Progress) -> Result<()> {
        if matches!(self, Self::Job(_)) && progress.pods_ended >= options.pods.get() {
            let job = stack.api().get(&format!("{}/load", jobs_path(stack)))?;
            if job["status"]["completionTime"].is_string() {
                let workflow = stack.workflow_path(&options.shape.workflows(1)[0]);
                stack.api().patch(&workflow, &json!({"status": {"phase": "Succeeded"}}))?;
            }
        }
        Ok(())
    }

    /// The others read the order from the Workflow.
    pub fn terminate(&self) {
        if let Self::Floor(Some(floor)) = self {
            floor.terminate();
        }
    }

    pub fn health(&mut self) -> Result<()> {
        match self {
            Self::Floor(floor) => floor.as_ref().map_or(Ok(()), Floor::health),
            Self::Job(process) => match process.exit_status() {
                Some(status) => bail!("kube-controller-manager has ended ({status})"),
                None => Ok(()),
            },
            Self::Argo(controller) => controller.health(),
        }
    }

    pub fn measure(&self, meter: &mut Meter) {
        meter.process(RIVAL, self.process_id());
    }

    fn process_id(&self) -> Option<u32> {
        match self {
            Self::Floor(_) => None,
            Self::Job(process) => Some(process.id()),
            Self::Argo(controller) => Some(controller.id()),
        }
    }
}

fn jobs_path(stack: &Stack) -> String {
    format!("/apis/batch/v1/namespaces/{}/jobs", stack.namespace())
}
