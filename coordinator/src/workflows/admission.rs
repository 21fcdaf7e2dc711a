//! Freezing a Workflow, and all that it refers to, into a run's spec.
//!
//! Only a definite answer refuses a workflow. Trouble with the API server delays it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tiphys_cluster::{Kind, found};
use tiphys_engine::Program;
use tiphys_lang::{Scope, expr, gofmt, yaml};
use tiphys_model::{Phase, Run, RunId, RunSpec, Settings, Source, Time};

use super::object::{Workflow, is_object_name};
use crate::term::Term;
use crate::trouble::Result;

const REPOSITORIES: &str = "artifact-repositories";
const DEFAULT_REPOSITORY: &str = "workflows.argoproj.io/default-artifact-repository";
/// A spec can be wrong in thousands of places, and the message has to fit in a status.
const PROBLEMS_NAMED: usize = 10;

pub(super) struct Admission {
    /// Finished already, if the workflow is refused.
    pub run: Run,
    pub spec: RunSpec,
    pub program: Option<Program>,
}

/// The phase and message of a workflow that cannot run.
pub(super) type Refusal = (Phase, String);

pub(super) async fn examine(term: &Term, object: &Workflow) -> Result<Admission> {
    let (spec, mut program) = freeze(term, object).await?;
    if let Some(reason) = inherited_status(object) {
        program = Err((Phase::Failed, reason.into()));
    }
    let name = object.name();
    let mut run = Run {
        uid: object.uid().into(),
        namespace: name.namespace,
        name: name.name,
        labels: object.labels(),
        created_at: gofmt::parse_rfc3339(object.metadata("creationTimestamp")).unwrap_or_else(Time::now),
        object_exists: true,
        ..Run::default()
    };
    match &program {
        Ok(program) => {
            let priority = program.plan.spec["priority"].as_i64().unwrap_or(0);
            run.priority = priority.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
            run.labels.extend(program.plan.labels.clone());
        }
        Err((phase, message)) => {
            let now = Some(Time::now());
            run = Run { phase: *phase, message: message.clone(), started_at: now, finished_at: now, ..run };
        }
    }
    Ok(Admission { run, spec, program: program.ok() })
}

/// Nodes that arrive with a new object stand for work that is not to be done again. Ignoring them would do it.
fn inherited_status(object: &Workflow) -> Option<&'static str> {
    if object.looks_retried() {
        Some("cannot retry: this Tiphys has no record of the first run. Resubmit the workflow instead")
    } else if object.nodes().is_some() || object["status"]["compressedNodes"].is_string() {
        Some(
            "invalid spec: status.nodes: `resubmit --memoized` is not supported. Retry the original workflow instead",
        )
    } else {
        None
    }
}

/// The spec to store, and its program unless the workflow is refused.
pub(super) async fn freeze(term: &Term, object: &Value) -> Result<(RunSpec, Result<Program, Refusal>)> {
    let source = Source {
        workflow: json!({"metadata": lasting_metadata(object), "spec": object["spec"]}),
        defaults: term.config.workflow_defaults.clone(),
        library: Vec::new(),
    };
    let secret = [(); 2].map(|()| uuid::Uuid::new_v4().simple().to_string()).concat();
    let mut spec =
        RunSpec { generation: 0, source, settings: Settings { secret, ..term.config.settings.clone() } };
    if let Some(message) = look_up_references(term, &mut spec.source).await? {
        return Ok((spec, Err((Phase::Failed, message))));
    }
    let mut program =
        match compile(RunId::default(), spec.clone()).and_then(|it| with_metadata(&mut spec, it)) {
            Ok(program) => program,
            Err(message) => return Ok((spec, Err((Phase::Failed, message)))),
        };
    match artifact_repository(term, &program).await? {
        Ok(found) => (spec.settings.artifact_repository, spec.settings.artifact_repository_ref) = found,
        Err(message) => return Ok((spec, Err((Phase::Error, message)))),
    }
    program.spec.settings = spec.settings.clone();
    Ok((spec, Ok(program)))
}

fn lasting_metadata(object: &Value) -> Value {
    let mut metadata = object["metadata"].as_object().cloned().unwrap_or_default();
    metadata.retain(|field, _| !matches!(field.as_str(), "resourceVersion" | "generation" | "finalizers"));
    metadata.into()
}

/// Says why not, if they are too large.
pub(crate) async fn look_up_references(term: &Term, source: &mut Source) -> Result<Option<String>> {
    let (namespace, mut bytes) = (source.metadata("namespace").to_owned(), 0);
    loop {
        let missing = tiphys_lang::missing(source);
        if missing.is_empty() {
            return Ok(None);
        }
        for reference in missing {
            let object = found(term.objects.get(reference.kind.into(), &namespace, &reference.name).await)?;
            bytes += object.as_ref().map_or(0, |object| object.to_string().len());
            if let Some(refusal) = Source::past_library_limit(bytes) {
                return Ok(Some(refusal));
            }
            source.library.push((reference, object));
        }
    }
}

pub(super) fn compile(run: RunId, spec: RunSpec) -> Result<Program, String> {
    Program::new(run, spec).map_err(|problems| {
        let mut named: Vec<String> = problems.iter().take(PROBLEMS_NAMED).map(ToString::to_string).collect();
        if problems.len() > named.len() {
            named.push(format!("and {} more", problems.len() - named.len()));
        }
        format!("invalid spec: {}", named.join("; "))
    })
}

/// Puts `workflowMetadata` into the stored metadata, where `workflow.labels` and the first status write find it.
fn with_metadata(spec: &mut RunSpec, program: Program) -> Result<Program, String> {
    let extra = &program.plan.workflow_metadata;
    let mut scope = program.global_scope();
    for (field, entries) in [("labels", &extra.labels), ("annotations", &extra.annotations)] {
        scope
            .vars
            .extend(entries.iter().map(|(key, value)| (format!("workflow.{field}.{key}"), json!(value))));
    }
    let mut labels = extra.labels.clone();
    // As in Argo. Duration estimates go by it. A template's name may be too long for a label.
    let template = &spec.source.workflow["spec"]["workflowTemplateRef"];
    if let Some(name) = template["name"].as_str().filter(|name| name.len() <= 63) {
        use tiphys_model::labels::{CLUSTER_WORKFLOW_TEMPLATE, WORKFLOW_TEMPLATE};
        let key =
            if template["clusterScope"] == true { CLUSTER_WORKFLOW_TEMPLATE } else { WORKFLOW_TEMPLATE };
        labels.insert(key.into(), name.into());
    }
    for (key, expression) in &extra.labels_from {
        let wrong = |cause: String| format!("invalid spec: spec.workflowMetadata.labelsFrom.{key}: {cause}");
        match expr::Expr::parse(expression)
            .and_then(|parsed| parsed.eval(&scope.at(format!("labelsFrom.{key}"))))
        {
            Ok(Value::String(value)) => labels.insert(key.clone(), value),
            Ok(other) => return Err(wrong(format!("the expression gives {other}, and must give a string"))),
            Err(error) => return Err(wrong(error.to_string())),
        };
    }
    // The API server would reject every status write, and the workflow would never start.
    check_metadata(&program.plan.labels, &program.plan.annotations)
        .map_err(|cause| format!("invalid spec: metadata: {cause}"))?;
    check_metadata(&labels, &extra.annotations)
        .map_err(|cause| format!("invalid spec: spec.workflowMetadata: {cause}"))?;
    if labels.is_empty() && extra.annotations.is_empty() {
        return Ok(program);
    }
    for (field, entries) in [("labels", &labels), ("annotations", &extra.annotations)] {
        let mut all = super::object::text_map(&spec.source.workflow["metadata"][field]);
        all.extend(entries.clone());
        spec.source.workflow["metadata"][field] = json!(all);
    }
    compile(program.run, spec.clone())
}

fn check_metadata(
    labels: &BTreeMap<String, String>,
    annotations: &BTreeMap<String, String>,
) -> Result<(), String> {
    /// Kubernetes allows 256 KiB, and our own annotation needs some of that.
    const ANNOTATION_BYTES: usize = 255 * 1024;
    let is_word = |text: &str| {
        let is_edge = |edge: char| edge.is_ascii_alphanumeric();
        let is_allowed = |inner: char| is_edge(inner) || "-_.".contains(inner);
        text.len() <= 63
            && text.starts_with(is_edge)
            && text.ends_with(is_edge)
            && text.chars().all(is_allowed)
    };
    let is_domain = |text: &str| is_object_name(text) && text.split('.').all(is_word);
    let is_key = |key: &str| {
        key.split_once('/').map_or(is_word(key), |(domain, name)| is_domain(domain) && is_word(name))
    };
    let keys = labels.keys().cloned().chain(annotations.keys().map(|key| key.to_lowercase()));
    if let Some(key) = keys.into_iter().find(|key| !is_key(key)) {
        return Err(format!("{key:?} is not a valid name for a label or an annotation"));
    }
    if let Some((key, value)) = labels.iter().find(|(_, value)| !value.is_empty() && !is_word(value)) {
        return Err(format!("invalid label value {value:?} for label {key:?}"));
    }
    if annotations.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > ANNOTATION_BYTES {
        return Err(format!("the annotations are over {ANNOTATION_BYTES} bytes"));
    }
    Ok(())
}

/// As in Argo: a reference is looked for in the workflow's namespace and then in ours. Without one, the
/// namespace's default comes before the controller's. Gives the repository, and the ConfigMap that it is in.
async fn artifact_repository(
    term: &Term,
    program: &Program,
) -> Result<Result<(Option<Value>, Option<Value>), String>> {
    let settings = &term.config.settings;
    let reference = &program.plan.spec["artifactRepositoryRef"];
    let given = |field: &str| reference[field].as_str().filter(|text| !text.is_empty());
    let name = given("configMap").unwrap_or(REPOSITORIES);
    let ours = reference.is_object().then_some(settings.controller_namespace.as_str());
    for namespace in [program.namespace()].into_iter().chain(ours).filter(|_| is_object_name(name)) {
        let Some(config_map) = found(term.objects.get(Kind::ConfigMap, namespace, name).await)? else {
            continue;
        };
        let key = given("key").or(config_map["metadata"]["annotations"][DEFAULT_REPOSITORY].as_str());
        let Some((key, text)) = key.and_then(|key| Some((key, config_map["data"][key].as_str()?))) else {
            continue;
        };
        let origin = Some(json!({"namespace": namespace, "configMap": name, "key": key}));
        let place = format!("key {key:?} of ConfigMap {namespace}/{name}");
        return Ok(match yaml::parse(key, text.as_bytes()).map(|documents| documents.into_iter().next()) {
            Ok(None) => Ok((None, origin)),
            Ok(Some(document)) if document.value.is_object() => Ok((Some(document.value), origin)),
            Ok(Some(_)) => Err(format!("the artifact repository in {place} is not a mapping")),
            Err(problem) => Err(format!("cannot read the artifact repository in {place}: {problem}")),
        });
    }
    Ok(match ours {
        None => Ok((settings.artifact_repository.clone(), None)),
        Some(_) => Err(format!(
            "failed to find any artifact repository for artifact repository ref \"{name}#{}\"",
            given("key").unwrap_or_default()
        )),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labelled(extra: Value) -> Result<Program, String> {
        let workflow = json!({"metadata": {"name": "w", "namespace": "n", "labels": {"own": "1"}}, "spec": {
            "entrypoint": "main",
            "arguments": {"parameters": [{"name": "team", "value": "blue"}]},
            "workflowMetadata": extra,
            "templates": [{"name": "main", "container": {"image": "busybox", "command": ["true"]}}],
        }});
        let mut spec = RunSpec { source: Source { workflow, ..Source::default() }, ..RunSpec::default() };
        compile(RunId(1), spec.clone()).and_then(|program| with_metadata(&mut spec, program))
    }

    #[test]
    fn workflow_metadata_joins_the_workflows_own_labels() {
        let from = json!({"team": {"expression": "workflow.parameters.team + '-' + workflow.labels.plain"}});
        let program = labelled(json!({"labels": {"plain": "x"}, "labelsFrom": from})).unwrap();
        assert_eq!(json!(program.plan.labels), json!({"own": "1", "plain": "x", "team": "blue-x"}));
    }

    #[test]
    fn metadata_that_kubernetes_would_reject_is_an_invalid_spec() {
        for extra in [
            json!({"labels": {"a": "two words"}}),
            json!({"labels": {"a/b/c": "x"}}),
            json!({"annotations": {"": "x"}}),
            json!({"labelsFrom": {"a": {"expression": "1 + 1"}}}),
            json!({"labelsFrom": {"a": {"expression": "repeat('x', 64)"}}}),
        ] {
            let message = labelled(extra.clone()).err().unwrap_or_default();
            assert!(message.starts_with("invalid spec: spec.workflowMetadata"), "{extra}: {message}");
        }
    }
}
