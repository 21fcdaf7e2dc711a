//! A pooled template, cut in two: what all the pool's pods have, and what each item brings.

use serde_json::{Value, json};
use tiphys_lang::plan::{Body, Template};
use tiphys_model::exec::{self, Item, PoolTask, Process, Task};
use tiphys_model::pool::{MAX_ITEM_BYTES, Size};

use super::build::{apply_patches, deadline_seconds};
use super::request::Request;
use super::wrap;
use crate::Error;
use crate::error::Result;
use crate::json::{append, into_text, is_set, list, take, take_list, text};
use crate::task::{self, token};

/// The fields of a container that an item brings.
const OF_ITEM: [&str; 4] = ["args", "command", "env", "workingDir"];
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

/// The attempt as a pool's pod gets it, in JSON. `request` is that for the pod which it does not get.
pub fn item(request: &Request) -> Result<String> {
    let raw = &request.step.template.raw;
    let written =
        &raw[if matches!(request.step.template.body, Body::Script) { "script" } else { "container" }];
    let mut main = json!({"name": exec::MAIN_CONTAINER});
    for field in OF_ITEM.into_iter().filter(|field| !written[field].is_null()) {
        main[field] = written[field].clone();
    }
    let template = json!({"container": main, "activeDeadlineSeconds": raw["activeDeadlineSeconds"]});
    let mut template = request.step.render("template", template)?;
    let mut spec = json!({"activeDeadlineSeconds": deadline_seconds(request, &template)?});
    spec["containers"] = vec![take(&mut template, "container")].into();
    apply_patches(request, request.step.render("podSpecPatch", raw["podSpecPatch"].clone())?, &mut spec)?;
    let containers = take_list(&mut spec, "containers");
    let mut main = containers.into_iter().find(|it| it["name"] == exec::MAIN_CONTAINER).unwrap_or_default();

    let words = take_list(&mut main, "command").into_iter().chain(take_list(&mut main, "args"));
    let own = take_list(&mut main, "env").into_iter().filter(|variable| variable["valueFrom"].is_null());
    let env = own.map(|mut it| (into_text(take(&mut it, "name")), into_text(take(&mut it, "value"))));
    let argos = wrap::step_variables(request).map(|(name, value)| (name.to_owned(), value));
    let process = Process {
        args: words.map(into_text).collect(),
        env: env.chain(argos).collect(),
        ..Process::default()
    };

    let mut task = task::build(&request.step)?;
    let deadline_seconds = spec["activeDeadlineSeconds"].as_u64();
    task.processes.insert(exec::MAIN_CONTAINER.into(), process);
    task.inputs.iter_mut().for_each(|input| input.in_place = true);
    task.has_deadline = deadline_seconds.is_some();
    let item = Item {
        node_id: request.node_id.into(),
        directory: main["workingDir"].as_str().filter(|dir| !dir.is_empty()).map(str::to_owned),
        deadline_seconds,
        token: wrap::has_outputs(&task).then(|| token(&request.step.run.settings.secret, request.id)),
        task,
    };
    let json = serde_json::to_string(&item).map_err(Error::invalid)?;
    if json.len() > MAX_ITEM_BYTES {
        let limit = MAX_ITEM_BYTES >> 20;
        return Err(Error::PastLimit(format!("the inputs of a pooled item pass the limit of {limit} MiB")));
    }
    Ok(json)
}
