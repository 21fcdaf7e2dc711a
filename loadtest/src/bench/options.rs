//! The command line of `loadtest`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};

use super::shape::Shape;
use crate::floor::Flaw;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Contender {
    Tiphys,
    /// A bare client that makes three writes a pod and keeps no records.
    Floor,
    /// Kubernetes' own controller, with an Indexed Job.
    Job,
    /// The controller that --argo names, at its defaults.
    Argo,
    /// The same with its rate limit lifted, a short requeue, no node events, and nodes in PostgreSQL.
    TunedArgo,
    /// Tiphys with simulated pods, and no API server.
    Simulated,
}

impl Contender {
    pub fn is_argo(self) -> bool {
        matches!(self, Self::Argo | Self::TunedArgo)
    }
}

/// Runs workflows on a real kube-apiserver and PostgreSQL, with a scripted kubelet, all on loopback.
/// Measures the run, and judges the promises from the API server's watch history.
///
/// Exits 0 if the run passed, 1 if it did not, and 2 on bad usage.
#[derive(Clone, Debug, Parser)]
#[command(name = "loadtest", version)]
pub struct Options {
    #[arg(long, value_enum, default_value = "tiphys")]
    pub contender: Contender,
    #[arg(long, value_enum, default_value = "flat")]
    pub shape: Shape,
    #[arg(long, default_value = "1000")]
    pub pods: NonZeroUsize,
    /// Run the Workflows of this file instead of a shape. Its other objects are created too.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shape", "pods"])]
    pub manifest: Option<PathBuf>,
    /// Each workflow's `spec.parallelism`.
    #[arg(long)]
    pub parallelism: Option<NonZeroUsize>,
    /// Each workflow's `spec.podGC.strategy`. No pod may be left at the end.
    #[arg(long, value_name = "STRATEGY", num_args = 0..=1, default_missing_value = "OnPodCompletion",
          value_parser = ["OnPodCompletion", "OnPodSuccess", "OnWorkflowCompletion", "OnWorkflowSuccess"])]
    pub pod_gc: Option<String>,
    /// How long each pod runs. Any time at all costs the API server two more writes a pod.
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 0)]
    pub pod_time: u64,
    /// Keep every pod running until all have started.
    #[arg(long, conflicts_with_all = ["manifest", "parallelism", "pod_time"])]
    pub all_at_once: bool,
    /// Keep every pod running, and terminate the workflow once this many run.
    #[arg(long, value_name = "PODS", conflicts_with_all = ["manifest", "parallelism", "pod_time", "all_at_once"])]
    pub terminate_at: Option<NonZeroUsize>,

    /// The binary under test [default: `tiphys` beside this program].
    #[arg(long, value_name = "FILE", help_heading = "Tiphys")]
    pub tiphys: Option<PathBuf>,
    #[arg(long, default_value = "3", help_heading = "Tiphys")]
    pub workers: NonZeroUsize,
    #[arg(long, default_value = "1", help_heading = "Tiphys")]
    pub coordinators: NonZeroUsize,
    #[arg(long, help_heading = "Tiphys")]
    pub shard_size: Option<NonZeroUsize>,
    /// Each worker's limit on API requests a second. The default is out of reach.
    #[arg(long, default_value_t = 100_000, help_heading = "Tiphys")]
    pub qps: u32,
    #[arg(long, value_parser = value_parser!(u64).range(1..=3600), help_heading = "Tiphys")]
    pub lease_seconds: Option<u64>,
    /// One more argument of each coordinator. May be repeated.
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = "Tiphys")]
    pub coordinator_arg: Vec<String>,
    /// One more argument of each worker. May be repeated.
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = "Tiphys")]
    pub worker_arg: Vec<String>,
    /// Keep the logs of the coordinators and workers in this folder.
    #[arg(long, value_name = "DIR", help_heading = "Tiphys")]
    pub logs: Option<PathBuf>,

    /// Argo's workflow-controller.
    #[arg(long, value_name = "FILE", required_if_eq_any = [("contender", "argo"), ("contender", "tuned-argo")],
          help_heading = "Argo")]
    pub argo: Option<PathBuf>,
    /// How long the tuned controller waits between two looks at a workflow.
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 1000, help_heading = "Argo")]
    pub argo_requeue: u64,

    /// Kill PostgreSQL once this share of the pods has ended.
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(..100),
          conflicts_with = "manifest", help_heading = "Faults")]
    pub outage_at: Option<u8>,
    /// How long PostgreSQL then stays down.
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 30,
        requires = "outage_at",
        help_heading = "Faults"
    )]
    pub outage_seconds: u32,
    /// Inject a process, network, database or API-server fault this often. Each lasts half of that time.
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "30",
          value_parser = value_parser!(u32).range(1..), help_heading = "Faults")]
    pub faults: Option<u32>,
    /// Chooses the faults and their order.
    #[arg(long, default_value_t = 1, help_heading = "Faults")]
    pub seed: u64,
    /// Make the floor break a promise, to see the checker fail.
    #[arg(long, value_enum, help_heading = "Faults")]
    pub flaw: Option<Flaw>,

    /// Give up after this long without progress.
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub patience: u32,
    /// Give up after this long in all, and report how far the run got.
    #[arg(long, value_name = "SECONDS")]
    pub time_limit: Option<u32>,
    /// Also write the figures to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    pub figures: Option<PathBuf>,
    /// The API server's `GOMEMLIMIT`.
    #[arg(long, value_name = "SIZE", default_value = "11GiB")]
    pub api_server_memory: String,
}

impl Options {
    /// What is wrong with a combination of values, which clap cannot express.
    pub fn conflict(&self) -> Option<&'static str> {
        use Contender::{Floor, Job, Simulated, Tiphys};
        let Self { contender, shape, .. } = *self;
        let has_faults = self.faults.is_some() || self.outage_at.is_some();
        let has_arguments = !(self.coordinator_arg.is_empty() && self.worker_arg.is_empty());
        let conflicts = [
            (
                matches!(contender, Floor | Job) && self.manifest.is_some(),
                "this contender cannot read a --manifest",
            ),
            (contender != Floor && self.flaw.is_some(), "--flaw needs --contender floor"),
            (contender == Job && shape != Shape::Flat, "a Job has no graph, so it needs --shape flat"),
            (contender == Job && self.pod_gc.is_some(), "a Job has no --pod-gc"),
            (
                contender != Tiphys && (self.lease_seconds.is_some() || has_arguments),
                "--lease-seconds, --coordinator-arg and --worker-arg need --contender tiphys",
            ),
            (contender == Simulated && shape == Shape::Many, "a simulated run is one workflow"),
            (
                contender == Simulated && (has_faults || self.pod_time > 0 || self.time_limit.is_some()),
                "a simulated run takes no faults, --pod-time or --time-limit",
            ),
            (
                self.holds_pods()
                    && !(matches!(contender, Tiphys | Floor) && matches!(shape, Shape::Flat | Shape::Nested)),
                "--all-at-once and --terminate-at need Tiphys or the floor, and --shape flat or nested",
            ),
            (self.terminate_at > Some(self.pods), "--terminate-at cannot be more than --pods"),
        ];
        conflicts.into_iter().find_map(|(conflicts, reason)| conflicts.then_some(reason))
    }

    /// Whether pods run until they are told to end.
    pub(super) fn holds_pods(&self) -> bool {
        self.all_at_once || self.terminate_at.is_some()
    }

    pub fn title(&self) -> String {
        let work = match &self.manifest {
            Some(file) => file.display().to_string(),
            None => format!("{} pods, {:?}", self.pods, self.shape).to_lowercase(),
        };
        let who = match self.contender {
            Contender::Tiphys | Contender::Simulated => &format!("Tiphys with {} workers", self.workers),
            Contender::Floor => "The floor",
            Contender::Job => "The Job controller",
            Contender::Argo => "Argo at its defaults",
            Contender::TunedArgo => "Argo, tuned",
        };
        let pods = if self.contender == Contender::Simulated { "simulated pods" } else { "scripted kubelet" };
        format!("{who}: {work} ({pods})")
    }
}
