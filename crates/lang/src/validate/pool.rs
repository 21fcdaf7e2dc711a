//! What a pool can run. Its pods are all alike, so only an item's task may vary.

use serde_json::Value;
use tiphys_model::labels;
use tiphys_model::pool::Size;

use super::Purpose;
use super::checker::Checker;
use crate::calls::{self, Call, Callee, Definition};
use crate::compile::{self, parts};
use crate::diagnostic::quoted;
use crate::field::{At, list};
use crate::tags;

/// The fields of a template that shape its pod, besides its container.
const OF_TEMPLATE: [&str; 16] = [
    "affinity",
    "automountServiceAccountToken",
    "hostAliases",
    "initContainers",
    "metadata",
    "nodeSelector",
    "podResources",
    "podSpecPatch",
    "priorityClassName",
    "resourceClaims",
    "schedulerName",
    "securityContext",
    "serviceAccountName",
    "sidecars",
    "tolerations",
    "volumes",
];
/// And those of the workflow, besides the volumes that are mounted.
const OF_WORKFLOW: [&str; 15] = [
    "affinity",
    "dnsConfig",
    "dnsPolicy",
    "hostAliases",
    "imagePullSecrets",
    "nodeSelector",
    "podMetadata",
    "podPriorityClassName",
    "podResources",
    "podSpecPatch",
    "resourceClaims",
    "schedulerName",
    "securityContext",
    "serviceAccountName",
    "tolerations",
];
/// The fields of a container that each item has for itself.
const OF_TASK: [&str; 4] = ["args", "command", "source", "workingDir"];
/// What a pod takes from the Steps or DAG that calls it.
const INHERITED: [&str; 3] = ["affinity", "nodeSelector", "tolerations"];
/// The variables that are not the same throughout a run.
const VARYING: [&str; 13] = [
    "inputs",
    "item",
    "lastRetry",
    "node",
    "outputs",
    "pod",
    "retries",
    "steps",
    "tasks",
    "workflow.duration",
    "workflow.failures",
    "workflow.outputs",
    "workflow.status",
];
const CHOOSES_NO_HOST: &str = "cannot apply to a pooled template, whose items do not choose their hosts";

pub(super) fn check_pool(checker: &mut Checker<'_>, template: &At<'_>, body: &'static str) {
    let world = checker.graph().world;
    // A failed merge is reported elsewhere.
    let Ok(merged) = world.with_defaults(template.value) else { return };
    let template = At { value: &merged, field: template.field.clone() };
    let concurrency = compile::annotation(&template, labels::POOL_CONCURRENCY);
    let Some(pool) = compile::annotation(&template, labels::POOL) else {
        concurrency.iter().for_each(|at| checker.error(&at.field, format!("needs {}", labels::POOL)));
        return;
    };
    if !matches!(body, "container" | "script") {
        return checker
            .error(&pool.field, format!("{body} templates cannot be pooled, only container and script"));
    }
    read_count(checker, &pool, Size::MAX_PODS);
    let concurrency = concurrency.and_then(|at| read_count(checker, &at, Size::MAX_CONCURRENCY));

    check_features(checker, &template, body);
    for (key, at) in template.get(body).entries() {
        match key {
            "env" => at.items().filter(|var| var.has("valueFrom")).for_each(|var| check_fixed(checker, &var)),
            _ if OF_TASK.contains(&key) => {}
            _ => check_fixed(checker, &at),
        }
    }
    let own = OF_TEMPLATE.into_iter().filter_map(|key| template.find(key));
    // The template's own takes the place of most.
    let applies = |key: &&str| matches!(*key, "hostAliases" | "podSpecPatch") || !template.has(key);
    let shared = OF_WORKFLOW.into_iter().filter(applies).map(|key| world.get(key));
    let volumes = world.get("volumes").items().filter(|volume| mounts(&merged, body, volume.text("name")));
    for at in own {
        check_fixed(checker, &at);
    }
    for at in shared.chain(volumes) {
        check_fixed(checker, &at);
    }
    for key in ["inputs", "outputs", "archiveLocation"] {
        check_secrets(checker, &template.get(key));
    }
    if concurrency > Some(1) {
        check_paths_vary(checker, &template);
    }
}

/// For a Steps or a DAG, which has no say in where a pool's pods go.
pub(super) fn check_pooled_callees<'w>(checker: &mut Checker<'w>, caller: &Definition<'w>) {
    let graph = checker.graph();
    let retry = caller.at.get("retryStrategy").get("affinity").find("nodeAntiAffinity");
    if retry.is_none() && !INHERITED.iter().any(|key| caller.at.has(key)) {
        return;
    }
    let sites =
        calls::sites(&caller.at).flat_map(|site| calls::site_hooks(&site).into_values().chain([site]));
    let callees = sites.flat_map(|at| match graph.callee(&Call { unit: caller.unit, at }) {
        Callee::Template(callee) => vec![callee],
        Callee::Named { candidates, .. } => candidates.into_iter().map(|(_, callee)| callee).collect(),
        _ => Vec::new(),
    });
    let merged = callees.filter_map(|callee| graph.world.with_defaults(callee.at.value).ok());
    let is_pooled = |value: &Value| {
        compile::annotation(&At { value, field: caller.at.field.clone() }, labels::POOL).is_some()
    };
    let pooled: Vec<_> = merged.filter(is_pooled).collect();
    for key in INHERITED {
        if let Some(at) = caller.at.find(key)
            && let Some(callee) = pooled.iter().find(|callee| callee[key].is_null())
        {
            let name = quoted(callee["name"].as_str().unwrap_or("inline"));
            checker.unsupported(
                &at.field,
                format!("cannot reach the pool of {name}: give that template its own"),
            );
        }
    }
    if let Some(at) = retry
        && !pooled.is_empty()
    {
        checker.unsupported(&at.field, CHOOSES_NO_HOST);
    }
}

fn read_count(checker: &mut Checker<'_>, at: &At<'_>, most: u32) -> Option<u32> {
    let text = checker.graph().fill(at.value.as_str().unwrap_or_default());
    let count = parts::count(&text).filter(|count| *count <= most);
    let given_later = checker.purpose() != Purpose::Run && text.contains("{{workflow.parameters.");
    if count.is_none() && !given_later {
        checker.error(&at.field, format!("expected a number from 1 to {most}, found {}", quoted(&text)));
    }
    count
}

fn check_features(checker: &mut Checker<'_>, template: &At<'_>, body: &'static str) {
    if template.value["daemon"] == true {
        checker.unsupported(&template.field.key("daemon"), "a daemon cannot be pooled");
    }
    let retry = template.find("retryStrategy").unwrap_or_else(|| checker.graph().world.get("retryStrategy"));
    if let Some(at) = retry.get("affinity").find("nodeAntiAffinity") {
        checker.unsupported(&at.field, CHOOSES_NO_HOST);
    }
    let reports_progress = template.get("metadata").get("annotations").has(labels::PROGRESS)
        || template.value[body].to_string().contains("ARGO_PROGRESS_FILE");
    if reports_progress {
        checker.unsupported(&template.field.key(body), "a pooled item cannot report its progress");
    }
    if body == "script" || template.get("inputs").has("artifacts") {
        let others = template.get("initContainers").items().chain(template.get("sidecars").items());
        for other in others.filter(|other| other.value["mirrorVolumeMounts"] == true) {
            let message = "cannot show a pooled item's script or inputs, which come after this has started";
            checker.unsupported(&other.field.key("mirrorVolumeMounts"), message);
        }
    }
}

fn mounts(template: &Value, body: &str, volume: &str) -> bool {
    let others = list(&template["initContainers"]).iter().chain(list(&template["sidecars"]));
    let mut mounts = others.chain([&template[body]]).flat_map(|container| list(&container["volumeMounts"]));
    mounts.any(|mount| mount["name"] == volume)
}

/// A variable of the text that may differ between items.
fn varying(checker: &Checker<'_>, text: &str) -> Option<String> {
    // A malformed expression is reported elsewhere.
    let names =
        tags::references(&checker.graph().fill(text)).ok()?.into_iter().map(|reference| reference.name);
    names.into_iter().find(|name| VARYING.iter().any(|root| tags::is_under(name, root)))
}

fn check_fixed(checker: &mut Checker<'_>, at: &At<'_>) {
    // Only `tiphys run` reads these, and it pools no template that it simulates.
    let entries = at.entries().filter(|(key, _)| !labels::SIMULATED.contains(key));
    let keys = at.entries().map(|(key, _)| key);
    if let Some(name) = keys.chain(at.value.as_str()).find_map(|text| varying(checker, text)) {
        let rule = "only the command, arguments, script, variables' values, working directory, inputs and \
                    outputs may";
        checker.unsupported(&at.field, format!("{name} would vary between the items of a pool: {rule}"));
    }
    entries.map(|(_, at)| at).chain(at.items()).for_each(|inner| check_fixed(checker, &inner));
}

/// The kubelet gives a pod its Secrets once, as it starts.
fn check_secrets(checker: &mut Checker<'_>, at: &At<'_>) {
    for (key, inner) in at.entries() {
        if key.ends_with("Secret") { check_fixed(checker, &inner) } else { check_secrets(checker, &inner) }
    }
    at.items().for_each(|inner| check_secrets(checker, &inner));
}

fn check_paths_vary(checker: &mut Checker<'_>, template: &At<'_>) {
    let (inputs, outputs) = (template.get("inputs"), template.get("outputs"));
    let files = outputs.get("parameters").items().map(|parameter| parameter.get("valueFrom"));
    let holders = inputs.get("artifacts").items().chain(outputs.get("artifacts").items()).chain(files);
    for path in holders.filter_map(|holder| holder.find("path")) {
        if varying(checker, path.value.as_str().unwrap_or_default()).is_none() {
            let message = format!(
                "the items that run at once in a pod would share this path: put {{{{pod.name}}}} in it, or drop {}",
                labels::POOL_CONCURRENCY
            );
            checker.unsupported(&path.field, message);
        }
    }
}
