//! All that a pod is built from, besides its task.

use serde_json::Value;
use tiphys_lang::plan::Template;
use tiphys_model::Time;
use tiphys_model::pod::PodId;

use crate::task;

pub struct Request<'a> {
    /// The run, the template and their variables.
    pub step: task::Request<'a>,
    /// The enclosing Steps or DAG, whose selector, affinity and tolerations are inherited.
    pub boundary: Option<&'a Template>,
    /// `spec.volumes`, with the tags filled in that only the templates around this one can answer.
    pub workflow_volumes: &'a Value,
    pub id: &'a PodId,
    pub pod_name: &'a str,
    pub node_name: &'a str,
    pub node_id: &'a str,
    pub on_exit: bool,
    /// The earliest of the workflow's deadline, the template's `timeout` and a retry's `maxDuration`.
    pub deadline: Option<Time>,
    /// The hosts on which earlier attempts failed, if the retry strategy avoids them.
    pub avoid_hosts: &'a [String],
    pub now: Time,
}
