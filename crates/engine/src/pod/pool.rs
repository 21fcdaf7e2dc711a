//! What all the pods of a pool have: the parts of its template that do not vary.

use serde_json::{Value, json};
use tiphys_lang::plan::{Body, Template};
use tiphys_model::exec::{self, PoolTask, Task};
use tiphys_model::pool::Size;

use super::request::Request;
use crate::Error;
use crate::error::Result;
use crate::json::{append, is_set, list, take, take_list, text};

/// Kubernetes' default.
const GRACE_SECONDS: u64 = 30;

/// The task of a pool's pod.
pub fn pool_task(request: &Request, size: Size) -> Result<Task> {
    if request.step.run.settings.api_url.is_none() {
        return Err(Error::invalid("a pool needs an address at which pods reach the coordinator's API"));
    }
    let Template { inputs, outputs, body, .. } = request.step.template;
    let fixed = |paths: Vec<&str>| -> Result<Vec<String>> {
        let rendered = request.step.render("paths", json!(paths))?;
        Ok(list(&rendered).iter().map(text).filter(|path| !has_tags(path)).map(str::to_owned).collect())
    };
    let files = outputs.parameters.iter().filter_map(|output| output.value_from.as_ref()?.path.as_deref());
    let pool = PoolTask {
        pod: request.pod_name.into(),
        concurrency: size.concurrency,
        inputs: fixed(inputs.artifacts.iter().filter_map(|input| input.text("path")).collect())?,
        outputs: fixed(
            outputs.artifacts.iter().filter_map(|output| output.text("path")).chain(files).collect(),
        )?,
        ..PoolTask::default()
    };
    // An empty one gives the pod the folder in which each item's script is put.
    let script = matches!(body, Body::Script).then(String::new);
    Ok(Task { script, pool: Some(pool), ..Task::default() })
}

fn has_tags(text: &str) -> bool {
    text.contains("{{")
}

/// Takes out of a pool's pod what its items bring. `spec` has its patches and all its volumes.
pub(super) fn leave_to_items(spec: &mut Value, pool: &mut PoolTask) {
    take(spec, "activeDeadlineSeconds");
    pool.grace_seconds = spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(GRACE_SECONDS);
    let is_lasting = |mount: &&Value| {
        let mut volumes = list(&spec["volumes"]).iter();
        volumes.any(|it| it["name"] == mount["name"] && it["emptyDir"].is_null() && it["ephemeral"].is_null())
    };
    let is_main = |container: &Value| container["name"] == exec::MAIN_CONTAINER;
    let mounts =
        list(&spec["containers"]).iter().filter(|it| is_main(it)).flat_map(|it| list(&it["volumeMounts"]));
    pool.lasting = mounts.filter(is_lasting).map(|mount| text(&mount["mountPath"]).into()).collect();

    for main in spec["containers"].as_array_mut().into_iter().flatten().filter(|it| is_main(it)) {
        // Either keeps that part of the image's own command from being looked up, as it would in a pod.
        if is_set(&take(main, "command")) {
            main["command"] = json!(["--"]);
        }
        if is_set(&take(main, "args")) {
            main["args"] = json!([]);
        }
        if has_tags(text(&main["workingDir"])) {
            take(main, "workingDir");
        }
        // Probes and hooks keep the variables that do not vary.
        let fixed = take_list(main, "env").into_iter().filter(|variable| !has_tags(text(&variable["value"])));
        let host = json!({"name": exec::HOST_VAR, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}});
        append(main, "env", fixed.chain([host]));
    }
}
