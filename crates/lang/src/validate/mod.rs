//! The rules that a workflow must meet before it starts.

use crate::calls::{self, Call, Callee, Graph};
use crate::diagnostic::{Diagnostic, quoted, suggestion};
use crate::world::World;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Run,
    Lint,
    LintTemplate,
}

pub(crate) fn world(world: &World<'_>, purpose: Purpose, out: &mut Vec<Diagnostic>) {
    out.extend(world.problems.iter().cloned());
    let report = if purpose == Purpose::Run { Diagnostic::error } else { Diagnostic::warning };
    for (object, field) in &world.lacking {
        out.push(report(field, format!("{:?} {} not found", object.kind, quoted(&object.name))));
    }
    if world.lacks_base() {
        return;
    }
    let graph = Graph::whole(world);
    let mut all = Vec::new();
    if purpose != Purpose::LintTemplate {
        all.push(Call { unit: &world.local, at: world.get("entrypoint") });
    }
    for template in &graph.templates {
        out.extend(template.problems.iter().cloned());
        all.extend(calls::sites(&template.at).map(|at| Call { unit: template.unit, at }));
    }
    for call in all {
        match graph.callee(&call) {
            Callee::Template(_) | Callee::Named { .. } => {}
            Callee::NoObject(object, field) => {
                out.push(report(&field, format!("{:?} {} not found", object.kind, quoted(&object.name))));
            }
            Callee::NoTemplate { unit, name, field } => {
                let message = format!(
                    "no template is named {}{}",
                    quoted(&name),
                    suggestion(&name, unit.by_name.keys())
                );
                out.push(Diagnostic::error(&field, message));
            }
            Callee::Unspecified => out.push(Diagnostic::error(&call.at.field, "a template is required")),
        }
    }
}
