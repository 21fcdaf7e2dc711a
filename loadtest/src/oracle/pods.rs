//! A pod as its workflow asked for it: without what either controller adds in order to run it, and
//! without the API server's defaults.

use serde_json::{Value, json};

use super::facts::{list, text};
use crate::corpus::edit_objects;
use crate::stack::parse_manifest;

const CONTAINERS: [&str; 3] = ["init", "wait", "tiphys-init"];
const VOLUMES: [&str; 8] = [
    "var-run-argo",
    "tmp-dir-argo",
    "argo-staging",
    "input-artifacts",
    "argo-env-config",
    "exec-sa-token",
    "tiphys",
    "tiphys-handover",
];
/// Argo's variables that Tiphys sets too, and whose values do not depend on the time.
const SHARED_VARIABLES: [&str; 3] = ["ARGO_WORKFLOW_NAME", "ARGO_NODE_ID", "ARGO_CONTAINER_NAME"];
/// The beginnings of the labels and annotations that a controller keeps for itself.
const MARKS: [&str; 4] = [
    "tiphys.io/",
    "workflows.argoproj.io/pod-gc-strategy",
    "workflows.argoproj.io/span",
    "workflows.argoproj.io/trace",
];
const ARGO_SCRIPT: &str = "/argo/staging/script";

/// The fields that the API server fills in, by the field that holds them.
const DEFAULTS: [(&str, &str, &str); 19] = [
    ("", "dnsPolicy", "ClusterFirst"),
    ("", "enableServiceLinks", "true"),
    ("", "preemptionPolicy", "PreemptLowerPriority"),
    ("", "priority", "0"),
    ("", "schedulerName", "default-scheduler"),
    ("", "terminationGracePeriodSeconds", "30"),
    ("configMap", "defaultMode", "420"),
    ("containers", "imagePullPolicy", "Always"),
    ("containers", "imagePullPolicy", "IfNotPresent"),
    ("containers", "terminationMessagePath", "/dev/termination-log"),
    ("containers", "terminationMessagePolicy", "File"),
    ("env", "value", ""),
    ("fieldRef", "apiVersion", "v1"),
    ("initContainers", "imagePullPolicy", "Always"),
    ("initContainers", "imagePullPolicy", "IfNotPresent"),
    ("initContainers", "terminationMessagePath", "/dev/termination-log"),
    ("initContainers", "terminationMessagePolicy", "File"),
    ("ports", "protocol", "TCP"),
    ("secret", "defaultMode", "420"),
];

/// Its spec, with its name, labels and annotations, and with what its executor is told.
pub fn essence(pod: &Value) -> Value {
    let mut spec = pod["spec"].clone();
    let (work, is_step) = match (instruction(&spec, "ARGO_TEMPLATE"), instruction(&spec, "TIPHYS_TASK")) {
        (Some(template), _) => {
            (of_template(&template), ["resource", "data"].iter().any(|it| template[it].is_object()))
        }
        (_, Some(task)) => (of_task(&task), task["step"].is_object()),
        _ => (Value::Null, false),
    };
    for field in ["initContainers", "containers"] {
        // The container of a `resource`, `data` or `http` step is the executor.
        let is_executor = |name: &str| CONTAINERS.contains(&name) || (is_step && name == "main");
        retain(&mut spec, field, |container| !is_executor(text(&container["name"])));
        items(&mut spec, field).for_each(unwrap);
    }
    // The executors' credentials are volumes in Argo, and variables in Tiphys.
    let containers = || ["initContainers", "containers"].into_iter().flat_map(|field| list(&spec[field]));
    let mounts = containers().flat_map(|container| list(&container["volumeMounts"]));
    let mounted: Vec<_> = mounts.map(|mount| mount["name"].clone()).collect();
    retain(&mut spec, "volumes", |volume| {
        let is_credential =
            volume["secret"]["secretName"] == volume["name"] && !mounted.contains(&volume["name"]);
        !VOLUMES.contains(&text(&volume["name"])) && !is_credential
    });
    // Their order means nothing to Kubernetes.
    if let Some(Value::Array(volumes)) = spec.get_mut("volumes") {
        volumes.sort_by_key(|volume| text(&volume["name"]).to_owned());
    }
    retain(&mut spec, "tolerations", |it| it["tolerationSeconds"] != 300);
    edit_objects(&mut spec, "", &mut |holder, object| {
        for (_, field, default) in DEFAULTS.iter().filter(|(of, ..)| *of == holder) {
            if object[field] == *default || default.parse::<Value>().is_ok_and(|it| object[field] == it) {
                remove(object, field);
            }
        }
    });
    // The second is the API server's copy of `serviceAccountName`.
    for field in ["schedulingGates", "serviceAccount"] {
        remove(&mut spec, field);
    }

    for field in ["labels", "annotations"] {
        let mut entries = pod["metadata"][field].as_object().cloned().unwrap_or_default();
        entries.retain(|key, _| !MARKS.iter().any(|mark| key.starts_with(mark)));
        spec[field] = entries.into();
    }
    spec["name"] = pod["metadata"]["name"].clone();
    spec["executor"] = work;
    spec
}

/// Takes the executor out of a container of the user's.
fn unwrap(container: &mut Value) {
    let words = list(&container["command"]);
    if ["emissary", "run", "after-handover"].contains(&words.get(1).map_or("", text))
        && ["/var/run/argo/", "/var/run/tiphys/", "/tiphys/"]
            .iter()
            .any(|dir| text(&words[0]).starts_with(dir))
    {
        container["command"] = words.iter().skip_while(|word| **word != "--").skip(1).cloned().collect();
    }
    // Tiphys' executor adds the script's path as it starts the command.
    retain(container, "args", |word| word != ARGO_SCRIPT);
    retain(container, "env", |variable| {
        let name = text(&variable["name"]);
        SHARED_VARIABLES.contains(&name)
            || !["ARGO_", "TIPHYS_", "TRACEPARENT", "TRACESTATE"].iter().any(|it| name.starts_with(it))
    });
    if let Some(Value::Array(variables)) = container.get_mut("env") {
        // The user's stay in their order, on which `$(VAR)` depends.
        variables.sort_by_key(|variable| SHARED_VARIABLES.iter().position(|name| variable["name"] == *name));
    }
    retain(container, "volumeMounts", |mount| !VOLUMES.contains(&text(&mount["name"])));
}

fn of_template(template: &Value) -> Value {
    let outputs = list(&template["outputs"]["parameters"]).iter().filter(|it| it["valueFrom"].is_object());
    let outputs = outputs.map(|it| output(&it["name"], &it["valueFrom"]));
    let has_place = |artifact: &&Value| {
        ["s3", "gcs", "azure", "http", "git", "raw"].iter().any(|kind| artifact[kind].is_object())
    };
    json!({
        "script": Some(&template["script"]["source"]).filter(|source| **source != ""),
        "outputs": outputs.collect::<Value>(),
        "inputs": list(&template["inputs"]["artifacts"]).iter().filter(has_place).map(input).collect::<Value>(),
        "objects": objects(template["resource"]["manifest"].as_str().and_then(|text| parse_manifest(text).ok()).into()),
    })
}

fn of_task(task: &Value) -> Value {
    json!({
        "script": task["script"],
        "outputs": list(&task["parameters"]).iter().map(|it| output(&it["name"], it)).collect::<Value>(),
        "inputs": list(&task["inputs"]).iter().map(|it| input(&it["artifact"])).collect::<Value>(),
        "objects": objects(task["step"]["resource"]["spec"]["objects"].clone()),
    })
}

/// Argo's controller adds the Workflow as their owner, and Tiphys leaves that to its executor.
fn objects(mut objects: Value) -> Value {
    for metadata in objects.as_array_mut().into_iter().flatten().filter_map(|it| it.get_mut("metadata")) {
        retain(metadata, "ownerReferences", |owner| owner["kind"] != "Workflow");
        if metadata["ownerReferences"] == json!([]) {
            remove(metadata, "ownerReferences");
        }
    }
    objects
}

fn output(name: &Value, from: &Value) -> Value {
    let Value::Object(mut fields) = from.clone() else { return Value::Null };
    fields.insert("name".into(), name.clone());
    fields.into()
}

/// Less what only says how the artifact was chosen.
fn input(artifact: &Value) -> Value {
    let mut artifact = artifact.clone();
    for field in ["from", "fromExpression", "globalName"] {
        remove(&mut artifact, field);
    }
    artifact
}

fn instruction(spec: &Value, name: &str) -> Option<Value> {
    let containers = list(&spec["initContainers"]).iter().chain(list(&spec["containers"]));
    let variable = containers.flat_map(|container| list(&container["env"])).find(|it| it["name"] == name)?;
    serde_json::from_str(text(&variable["value"])).ok()
}

fn items<'a>(object: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
}

fn retain(object: &mut Value, field: &str, keep: impl FnMut(&Value) -> bool) {
    if let Some(Value::Array(items)) = object.get_mut(field) {
        items.retain(keep);
    }
}

fn remove(object: &mut Value, field: &str) {
    if let Value::Object(fields) = object {
        fields.remove(field);
    }
}
