//! Counts the contender's writes, from the API server's own metrics.

use std::ops::{Add, Sub};
use std::sync::Mutex;

use anyhow::Result;
use http::Method;

use crate::api::Api;
use crate::metrics::Metrics;
use crate::runtime::lock;

/// Requests to create, change or delete, whatever their answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Writes {
    pub pods: i64,
    /// Those of Jobs too, since a Job stands in for a Workflow.
    pub workflows: i64,
    /// By Argo's sidecar, which the kubelet plays, and by its controller.
    pub task_results: i64,
    pub events: i64,
}

impl Writes {
    pub fn total(self) -> i64 {
        self.pods + self.workflows + self.task_results + self.events
    }
}

impl Add for Writes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            pods: self.pods + other.pods,
            workflows: self.workflows + other.workflows,
            task_results: self.task_results + other.task_results,
            events: self.events + other.events,
        }
    }
}

impl Sub for Writes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            pods: self.pods - other.pods,
            workflows: self.workflows - other.workflows,
            task_results: self.task_results - other.task_results,
            events: self.events - other.events,
        }
    }
}

/// Counts on through restarts of the API server.
#[derive(Default)]
pub(super) struct WriteCounter {
    /// What API servers that have since been killed had counted.
    carried: Mutex<Writes>,
}

impl WriteCounter {
    /// Leaves out the writes that went through `api` itself.
    pub fn count(&self, api: &Api) -> Result<Writes> {
        let (pods, workflows) = api.written();
        let own =
            Writes { pods: pods.cast_signed(), workflows: workflows.cast_signed(), ..Writes::default() };
        Ok(served_writes(api)? + *lock(&self.carried) - own)
    }

    /// The API server's counters die with it, so this comes just before each kill.
    pub fn carry_over(&self, api: &Api) -> Result<()> {
        let served = served_writes(api)?;
        let mut carried = lock(&self.carried);
        *carried = *carried + served;
        Ok(())
    }
}

fn served_writes(api: &Api) -> Result<Writes> {
    let metrics = Metrics { text: api.request(Method::GET, "/metrics", None)? };
    let mut writes = Writes::default();
    for sample in metrics.samples("apiserver_request_total") {
        let counter = match (sample.label("verb"), sample.label("resource"), sample.label("subresource")) {
            // Only the kubelet writes a pod's status and binding.
            ("GET" | "LIST" | "WATCH" | "CONNECT", ..) | (_, "pods", "status" | "binding") => continue,
            (_, "pods", _) => &mut writes.pods,
            (_, "workflows" | "jobs", _) => &mut writes.workflows,
            (_, "workflowtaskresults", _) => &mut writes.task_results,
            (_, "events", _) => &mut writes.events,
            _ => continue,
        };
        *counter += sample.value as i64;
    }
    Ok(writes)
}
