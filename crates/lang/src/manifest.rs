//! The ways in: what a workflow needs looked up, its plan, and what is wrong with an object.

use serde_json::Value;
use tiphys_model::{ObjectRef, Source};

use crate::calls::{Graph, is_object_name};
use crate::diagnostic::{Diagnostic, quoted, suggestion};
use crate::field::Field;
use crate::plan::Plan;
use crate::schema;
use crate::validate::{self, Purpose};
use crate::world::World;

/// The kinds of object that [`lint`] knows.
pub const KINDS: [&str; 4] = ["Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate", "CronWorkflow"];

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
pub fn compile(source: &Source) -> Result<Plan, Vec<Diagnostic>> {
    let mut problems = Vec::new();
    let world = workflow(source, &mut problems);
    validate::world(&world, Purpose::Run, &mut problems);
    problems.retain(Diagnostic::is_error);
    if problems.is_empty() { Ok(crate::compile::plan(&world)) } else { Err(problems) }
}

/// All that is wrong with an object of one of the [`KINDS`].
///
/// A reference to an object that `library` does not list is a warning, since it may be on the cluster.
pub fn lint(object: &Value, library: &[(ObjectRef, Option<Value>)]) -> Vec<Diagnostic> {
    let root = Field::default();
    let (record, purpose) = match object["kind"].as_str().unwrap_or("Workflow") {
        "Workflow" => ("Workflow", Purpose::Lint),
        "WorkflowTemplate" | "ClusterWorkflowTemplate" => ("Workflow", Purpose::LintTemplate),
        "CronWorkflow" => ("CronWorkflow", Purpose::Lint),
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
    let (spec, field) = if record == "CronWorkflow" {
        (object["spec"]["workflowSpec"].take(), root.key("spec").key("workflowSpec"))
    } else {
        (object["spec"].take(), root.key("spec"))
    };
    validate::world(&World::new(&object["metadata"], spec, field, None, library), purpose, &mut problems);
    problems
}

fn workflow<'s>(source: &'s Source, problems: &mut Vec<Diagnostic>) -> World<'s> {
    let root = Field::default();
    let mut object = schema::clean(&source.workflow, "Workflow", &root, problems);
    let spec = object["spec"].take();
    World::new(&object["metadata"], spec, root.key("spec"), source.defaults.as_ref(), &source.library)
}
