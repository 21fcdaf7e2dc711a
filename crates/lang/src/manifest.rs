//! The ways in: what a workflow needs looked up, its plan, and what is wrong with an object.

use serde_json::Value;
use tiphys_model::names::is_object_name;
use tiphys_model::{ObjectRef, Source};

use crate::calls::Graph;
use crate::diagnostic::{Diagnostic, quoted, suggestion};
use crate::field::{At, Field, Origin};
use crate::plan::Plan;
use crate::schema;
use crate::validate::{self, Purpose};
use crate::world::World;

/// The kinds of object that [`lint`] knows.
pub const KINDS: [&str; 4] = ["Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate", "CronWorkflow"];

const API_VERSION: &str = "argoproj.io/v1alpha1";
/// A name goes into a label.
const MAX_NAME: usize = 63;
/// They go into a condition of the status.
const IGNORED_NAMED: usize = 10;

/// The objects to look up next. Add each to the library, as `None` if it does not exist, and ask
/// again until there are no more.
pub fn missing(source: &Source) -> Vec<ObjectRef> {
    let world = workflow(source, &mut Vec::new());
    let mut wanted = Graph::whole(&world).wanted;
    wanted.extend(world.lacking.iter().map(|(object, _)| object.clone()));
    for (known, _) in &source.library {
        wanted.remove(known);
    }
    wanted.into_iter().filter(|object| is_object_name(&object.name)).collect()
}

/// Validates a workflow and compiles it. The same source always gives the same plan.
///
/// Like Argo's controller it passes over unknown fields, and names them in [`Plan::ignored`].
pub fn compile(source: &Source) -> Result<Plan, Vec<Diagnostic>> {
    let mut problems = Vec::new();
    let world = workflow(source, &mut problems);
    validate::world(&world, Purpose::Run, &mut problems);
    problems.retain(Diagnostic::is_error);
    // An unknown field may be the cause of the other errors.
    if problems.iter().any(|problem| !problem.is_unknown_field) {
        return Err(problems);
    }
    let mut ignored: Vec<_> = problems.iter().take(IGNORED_NAMED).map(ToString::to_string).collect();
    ignored.extend(
        (problems.len() > IGNORED_NAMED).then(|| format!("and {} more", problems.len() - IGNORED_NAMED)),
    );
    Ok(Plan { ignored, ..crate::compile::plan(world) })
}

/// All that is wrong with a workflow that is being submitted, its own unknown fields included.
pub fn check(source: &Source) -> Vec<Diagnostic> {
    let mut problems = Vec::new();
    let world = workflow(source, &mut problems);
    validate::world(&world, Purpose::Run, &mut problems);
    problems.retain(concerns_subject);
    problems
}

/// An unknown field of another object is for that object's own lint to refuse.
fn concerns_subject(problem: &Diagnostic) -> bool {
    !problem.is_unknown_field || *problem.field.origin() == Origin::Subject
}

/// Whether [`lint`] has something to say about `object`: it is of one of the [`KINDS`], or was meant to
/// be. Other objects, such as a Secret or an Argo Events Sensor, may share a file with them.
pub fn is_lintable(object: &Value) -> bool {
    let Some(kind) = object["kind"].as_str() else { return false };
    let foreign = object["apiVersion"].as_str().is_some_and(|version| !version.contains("argo"));
    KINDS.contains(&kind)
        || (!foreign && (kind == "WorkflowEventBinding" || !suggestion(kind, KINDS).is_empty()))
}

/// All that is wrong with an object of one of the [`KINDS`].
///
/// A reference to an object that `library` does not list is a warning, since it may be on the cluster.
pub fn lint(object: &Value, library: &[(ObjectRef, Option<Value>)]) -> Vec<Diagnostic> {
    let root = Field::default();
    let (record, purpose) = match object["kind"].as_str().unwrap_or("Workflow") {
        "Workflow" => ("Workflow", Purpose::Lint),
        "WorkflowTemplate" | "ClusterWorkflowTemplate" => ("Workflow", Purpose::LintTemplate),
        "CronWorkflow" => ("CronWorkflow", Purpose::Schedule),
        "WorkflowEventBinding" => {
            return vec![Diagnostic::error(&root.key("kind"), schema::refusal("event bindings"))];
        }
        other => {
            let message = format!("unknown kind {}{}", quoted(other), suggestion(other, KINDS));
            return vec![Diagnostic::error(&root.key("kind"), message)];
        }
    };
    let mut problems = Vec::new();
    let mut object = schema::clean(object, record, &root, &mut problems);
    if object["apiVersion"].as_str().is_some_and(|version| version != API_VERSION) {
        problems.push(Diagnostic::error(&root.key("apiVersion"), format!("expected {API_VERSION}")));
    }
    let whole = At { value: &object, field: root.clone() };
    validate::name_characters(&whole, &mut problems);
    let world = if purpose == Purpose::Schedule {
        validate::cron(&whole, &mut problems);
        let spec = object["spec"]["workflowSpec"].take();
        World::new(
            &object["spec"]["workflowMetadata"],
            spec,
            root.key("spec").key("workflowSpec"),
            None,
            library,
        )
    } else {
        validate::object_name(&whole, MAX_NAME, &mut problems);
        let spec = object["spec"].take();
        World::new(&object["metadata"], spec, root.key("spec"), None, library)
    };
    validate::world(&world, purpose, &mut problems);
    problems.retain(concerns_subject);
    problems
}

fn workflow<'s>(source: &'s Source, problems: &mut Vec<Diagnostic>) -> World<'s> {
    let root = Field::default();
    let mut object = schema::clean(&source.workflow, "Workflow", &root, problems);
    validate::object_name(&At { value: &object, field: root.clone() }, MAX_NAME, problems);
    let spec = object["spec"].take();
    World::new(&object["metadata"], spec, root.key("spec"), source.defaults.as_ref(), &source.library)
}
