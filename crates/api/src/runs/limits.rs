//! Changing the limits of a run under way. The Workflow object holds them, and the leader follows it.

use axum::response::Response;
use serde_json::{Map, Value, json};
use tiphys_engine::Wishes;
use tiphys_model::labels;

use crate::argo::actions::edit;
use crate::call::{Call, reply};
use crate::error::{Result, invalid};
use crate::types::{LimitsRequest, RunBrief};

pub async fn set(call: Call) -> Result<Response> {
    let (patch, workflow) =
        (patch(call.json()?).map_err(|cause| invalid(cause.into()))?, call.live_workflow().await?);
    if let Some(planned) = call.api.planned(&workflow).await? {
        let problems = Wishes::read(&planned.program, &patch).problems;
        if !problems.is_empty() {
            return Err(invalid(problems.join("; ")));
        }
    }
    reply(RunBrief::of(&edit(&call, &workflow, "Set", patch).await?))
}

fn patch(request: LimitsRequest) -> std::result::Result<Value, &'static str> {
    let LimitsRequest { template, parallelism, deadline_seconds, priority, failure_budget, pool } = request;
    let (of_workflow, of_template) =
        (deadline_seconds.is_some() || priority.is_some(), failure_budget.is_some() || pool.is_some());
    let given =
        |fields: [(String, Value); 3]| Map::from_iter(fields.into_iter().filter(|it| !it.1.is_null()));
    match template {
        _ if !of_workflow && !of_template && parallelism.is_none() => Err("give a limit to set"),
        None if of_template => Err("a failure budget and a pool are a template's: name it"),
        Some(_) if of_workflow => {
            Err("the deadline and the priority are the workflow's, and not a template's")
        }
        None => Ok(json!({"spec": given([
            ("parallelism".into(), parallelism.into()),
            ("activeDeadlineSeconds".into(), deadline_seconds.into()),
            ("priority".into(), priority.into()),
        ])})),
        Some(template) => {
            let values = [
                (labels::PARALLELISM_OF, parallelism.map(|size| size.to_string())),
                (labels::FAILURE_BUDGET_OF, failure_budget),
                (labels::POOL_OF, pool.map(|pods| pods.to_string())),
            ];
            let annotations = values.map(|(prefix, value)| (format!("{prefix}/{template}"), value.into()));
            Ok(json!({"metadata": {"annotations": given(annotations)}}))
        }
    }
}
