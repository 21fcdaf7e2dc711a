//! From a template to a pod. Users' fragments stay JSON, so fields that we do not know pass through.

use serde_json::{Map, Value, json};
use tiphys_lang::tags::{self, Unresolved};
use tiphys_lang::{Placed, merge, yaml};
use tiphys_model::{Time, exec, labels};

use super::{Manifest, Request, containers, placement, task, wrap};

/// The fields of a template that reach its pod. The others are never copied or substituted.
const TEMPLATE_FIELDS: [&str; 24] = [
    "activeDeadlineSeconds",
    "affinity",
    "automountServiceAccountToken",
    "container",
    "containerSet",
    "data",
    "executor",
    "hostAliases",
    "http",
    "initContainers",
    "metadata",
    "nodeSelector",
    "podResources",
    "podSpecPatch",
    "priorityClassName",
    "resource",
    "resourceClaims",
    "schedulerName",
    "script",
    "securityContext",
    "serviceAccountName",
    "sidecars",
    "tolerations",
    "volumes",
];

/// A pod's field, the template's field that gives it, and the workflow's if the template has none.
const INHERITED: [(&str, &str, &str); 11] = [
    ("automountServiceAccountToken", "automountServiceAccountToken", "automountServiceAccountToken"),
    ("dnsConfig", "", "dnsConfig"),
    ("dnsPolicy", "", "dnsPolicy"),
    ("hostNetwork", "", "hostNetwork"),
    ("imagePullSecrets", "", "imagePullSecrets"),
    ("priorityClassName", "priorityClassName", "podPriorityClassName"),
    ("resourceClaims", "resourceClaims", "resourceClaims"),
    ("resources", "podResources", "podResources"),
    ("schedulerName", "schedulerName", "schedulerName"),
    ("securityContext", "securityContext", "securityContext"),
    ("serviceAccountName", "serviceAccountName", "serviceAccountName"),
];

/// Every pod of Argo has these, so a patch may mount them.
const ARGOS_VOLUMES: [&str; 2] = ["tmp-dir-argo", "var-run-argo"];

/// A node's name holds its item, which has no limit, and a pod's annotations have one.
const MAX_NODE_NAME_BYTES: usize = 4096;

/// Builds an attempt's pod. An error is the node's message.
pub fn build(request: &Request) -> Result<Manifest, String> {
    let wanted = TEMPLATE_FIELDS.iter().filter_map(|&field| {
        let value = request.template.raw.get(field).filter(|value| is_set(value))?;
        Some((field.to_owned(), value.clone()))
    });
    let mut template = request.render("template", Value::Object(wanted.collect()))?;

    let mut task = task::plan(request, &mut template)?;
    let mut spec = json!({"restartPolicy": "Never"});
    containers::add(request, &mut template, &mut task, &mut spec)?;
    inherit(request, &mut template, &mut spec)?;
    if task.step.is_some() {
        use_executor_account(request, &template, &mut spec)?;
    }
    if let Some(seconds) = deadline_seconds(request, &template)? {
        spec["activeDeadlineSeconds"] = seconds.into();
    }

    let own_volumes = list(&template["volumes"]).len();
    let volumes = volumes(request, &mut template)?;
    let shared: Vec<Value> = volumes[own_volumes..].iter().map(|volume| volume["name"].clone()).collect();
    spec["volumes"] = volumes.into();
    let patches = [request.workflow_field("podSpecPatch")?, take(&mut template, "podSpecPatch")];
    for (patch, owner) in patches.iter().zip(["workflow", "template"]) {
        apply_patch(&mut spec, patch).map_err(|cause| format!("the {owner}'s podSpecPatch: {cause}"))?;
    }
    check_shape(&spec)?;

    placement::constrain(&mut spec, request.avoid_hosts)?;
    let metadata = metadata(request, &mut template, &spec)?;
    let download = wrap::install(request, task, &mut spec)?;
    keep_mounted_volumes(&mut spec, &shared)?;

    let mut pod = json!({"apiVersion": "v1", "kind": "Pod"});
    pod["metadata"] = metadata;
    pod["spec"] = spec;
    Ok(Manifest { pod, download })
}

impl Request<'_> {
    /// Tags that name nothing stay, as in Argo: scripts often carry other tools' templates.
    /// Each `place` draws random values of its own.
    pub(super) fn render(&self, place: &str, mut value: Value) -> Result<Value, String> {
        tags::render_json(&mut value, &Placed::new(self.scope, place), Unresolved::Keep)
            .map_err(|error| error.to_string())?;
        Ok(value)
    }

    /// A field of the workflow's spec, substituted, or null.
    pub(super) fn workflow_field(&self, field: &str) -> Result<Value, String> {
        match self.plan.spec.get(field).filter(|value| is_set(value)) {
            Some(value) => self.render(field, value.clone()),
            None => Ok(Value::Null),
        }
    }

    pub(super) fn owner_reference(&self) -> Value {
        json!({
            "apiVersion": "argoproj.io/v1alpha1",
            "kind": "Workflow",
            "name": self.run.source.metadata("name"),
            "uid": self.run.source.metadata("uid"),
            "controller": true,
            "blockOwnerDeletion": true,
        })
    }

    /// The earliest limit that comes from outside the template's `activeDeadlineSeconds`.
    pub(super) fn deadline(&self) -> Option<Time> {
        [self.workflow_deadline, self.timeout_at, self.retry_deadline].into_iter().flatten().min()
    }
}

/// Go cannot tell an empty text or list from a missing one, and Argo's fallbacks rely on that.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Bool(_) | Value::Number(_) | Value::Object(_) => true,
    }
}

/// Removes a field. Null if it is missing.
pub(super) fn take(object: &mut Value, field: &str) -> Value {
    object.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default()
}

pub(super) fn take_list(object: &mut Value, field: &str) -> Vec<Value> {
    into_list(take(object, field))
}

pub(super) fn into_list(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { Vec::new() }
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Adds to a list that may not exist yet, and leaves no empty one behind.
pub(super) fn append(object: &mut Value, field: &str, more: impl IntoIterator<Item = Value>) {
    let mut items = take_list(object, field);
    items.extend(more);
    if let Some(fields) = object.as_object_mut().filter(|_| !items.is_empty()) {
        fields.insert(field.into(), items.into());
    }
}

/// A whole number that a tag may have given as text.
pub(super) fn integer(value: &Value, field: &str) -> Result<Option<i64>, String> {
    if value.is_null() {
        return Ok(None);
    }
    let number = value.as_i64().or_else(|| value.as_str()?.trim().parse().ok());
    number.map(Some).ok_or_else(|| format!("{field}: {value} is not a whole number"))
}

fn inherit(request: &Request, template: &mut Value, spec: &mut Value) -> Result<(), String> {
    for (field, of_template, of_workflow) in INHERITED {
        let value = match take(template, of_template) {
            Value::Null => request.workflow_field(of_workflow)?,
            own => own,
        };
        if !value.is_null() {
            spec[field] = value;
        }
    }
    for field in ["nodeSelector", "affinity", "tolerations"] {
        let counts = |value: &Value| is_set(value) && (field == "affinity" || *value != json!({}));
        let own = take(template, field);
        let value = match request.boundary.map(|boundary| &boundary.raw[field]).filter(|value| counts(value))
        {
            _ if counts(&own) => own,
            Some(of_boundary) => request.render(field, of_boundary.clone())?,
            None => request.workflow_field(field)?,
        };
        if !value.is_null() {
            spec[field] = value;
        }
    }
    append(spec, "hostAliases", into_list(request.workflow_field("hostAliases")?));
    append(spec, "hostAliases", take_list(template, "hostAliases"));
    Ok(())
}

/// `executor.serviceAccountName` matters only in the pods where the executor is alone.
fn use_executor_account(request: &Request, template: &Value, spec: &mut Value) -> Result<(), String> {
    let of_workflow = request.workflow_field("executor")?;
    let accounts = [&template["executor"]["serviceAccountName"], &of_workflow["serviceAccountName"]];
    if let Some(account) = accounts.into_iter().find(|account| is_set(account)) {
        spec["serviceAccountName"] = account.clone();
        spec["automountServiceAccountToken"] = true.into();
    }
    Ok(())
}

fn deadline_seconds(request: &Request, template: &Value) -> Result<Option<i64>, String> {
    let own = integer(&template["activeDeadlineSeconds"], "activeDeadlineSeconds")?;
    if let Some(seconds) = own.filter(|seconds| *seconds <= 0) {
        return Err(format!("activeDeadlineSeconds: {seconds} is not positive"));
    }
    // Rounded up, so that the kubelet never ends a pod before its time.
    let left = request.deadline().map(|at| at.0.saturating_sub(request.now.0).saturating_add(999) / 1000);
    Ok(own.into_iter().chain(left).min().map(|seconds| seconds.clamp(1, i32::MAX.into())))
}

/// Every volume that the pod may mount. The template's hide the workflow's, and those hide the claims.
fn volumes(request: &Request, template: &mut Value) -> Result<Vec<Value>, String> {
    let mut volumes = take_list(template, "volumes");
    let mut others = into_list(request.render("volumes", request.workflow_volumes.clone())?);
    for claim in list(&request.plan.spec["volumeClaimTemplates"]) {
        let name = request.render("claim", claim["metadata"]["name"].clone())?;
        let claim_name = format!("{}-{}", request.run.source.metadata("name"), text(&name));
        others.push(json!({"name": name, "persistentVolumeClaim": {"claimName": claim_name}}));
    }
    others.extend(ARGOS_VOLUMES.map(|name| json!({"name": name, "emptyDir": {}})));
    for volume in others {
        if !volumes.iter().any(|known| known["name"] == volume["name"]) {
            volumes.push(volume);
        }
    }
    Ok(volumes)
}

/// Drops the workflow's volumes that nothing mounts, since a claim would still tie the pod to a zone. As in
/// Argo, the template's own are kept, and so is what a patch adds.
fn keep_mounted_volumes(spec: &mut Value, shared: &[Value]) -> Result<(), String> {
    let mut volumes = take_list(spec, "volumes");
    let containers = list(&spec["initContainers"]).iter().chain(list(&spec["containers"]));
    let uses =
        containers.flat_map(|each| list(&each["volumeMounts"]).iter().chain(list(&each["volumeDevices"])));
    let mounted: Vec<&Value> = uses.map(|mount| &mount["name"]).collect();
    if let Some(name) = mounted.iter().find(|name| !volumes.iter().any(|volume| volume["name"] == ***name)) {
        return Err(format!("volume '{}' not found in workflow spec", text(name)));
    }
    volumes.retain(|volume| mounted.contains(&&volume["name"]) || !shared.contains(&volume["name"]));
    append(spec, "volumes", volumes);
    Ok(())
}

fn apply_patch(spec: &mut Value, patch: &Value) -> Result<(), String> {
    let Some(source) = patch.as_str() else { return Ok(()) };
    let patch: Value = match serde_json::from_str(source) {
        Ok(patch) => patch,
        Err(_) => {
            let documents =
                yaml::parse("podSpecPatch", source.as_bytes()).map_err(|error| error.to_string())?;
            documents.into_iter().next().map(|document| document.value).unwrap_or_default()
        }
    };
    match patch {
        Value::Null => Ok(()),
        Value::Object(_) => merge::strategic(spec, &patch),
        _ => Err("it must be a map of a pod spec's fields".into()),
    }
}

/// A patch can put anything anywhere, and what follows writes into these.
fn check_shape(spec: &Value) -> Result<(), String> {
    let mut all = list(&spec["containers"]).iter().chain(list(&spec["initContainers"]));
    if list(&spec["containers"]).is_empty() || !all.all(Value::is_object) {
        return Err("podSpecPatch: the pod's containers must remain a list of containers".into());
    }
    Ok(())
}

fn metadata(request: &Request, template: &mut Value, spec: &Value) -> Result<Value, String> {
    let workflow = &request.run.source;
    let mut labels = Map::new();
    labels.insert(labels::COMPLETED.into(), "false".into());
    if request.on_exit {
        labels.insert(labels::ON_EXIT.into(), "true".into());
    }

    let name = &request.node_name[..request.node_name.floor_char_boundary(MAX_NODE_NAME_BYTES)];
    let ellipsis = if name.len() < request.node_name.len() { "…" } else { "" };
    let own = || {
        list(&spec["containers"])
            .iter()
            .filter(|each| containers::is_own(request.template, text(&each["name"])))
    };
    let main = own().find(|each| each["name"] == exec::MAIN_CONTAINER).or_else(|| own().next_back());
    let mut annotations = Map::new();
    annotations.insert(labels::NODE_NAME.into(), format!("{name}{ellipsis}").into());
    annotations.insert(labels::NODE_ID.into(), request.node_id.into());
    annotations
        .extend(main.map(|main| ("kubectl.kubernetes.io/default-container".into(), main["name"].clone())));

    for mut given in [request.workflow_field("podMetadata")?, take(template, "metadata")] {
        for (field, into) in [("labels", &mut labels), ("annotations", &mut annotations)] {
            if let Value::Object(entries) = take(&mut given, field) {
                into.extend(entries.into_iter().map(|(key, value)| (key, task::into_text(value).into())));
            }
        }
    }

    // The pod is found by these, so no template may change them.
    labels.insert(labels::WORKFLOW.into(), workflow.metadata("name").into());
    if let Some(instance) = &request.run.settings.instance_id {
        labels.insert(labels::INSTANCE_ID.into(), instance.as_str().into());
    }
    annotations.insert(labels::ATTEMPT.into(), request.attempt.to_string().into());
    if request.template.daemon {
        annotations.insert(labels::DAEMON.into(), "true".into());
    }

    let mut metadata = json!({"name": request.pod_name, "namespace": workflow.metadata("namespace")});
    metadata["labels"] = labels.into();
    metadata["annotations"] = annotations.into();
    metadata["ownerReferences"] = vec![request.owner_reference()].into();
    Ok(metadata)
}
