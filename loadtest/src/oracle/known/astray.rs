//! The runs in which Argo goes wrong and carries on. Once that shows, nothing more can be compared.

use serde_json::Value;

use super::reasons::*;
use super::{Sides, list, local, misread};
use crate::oracle::facts::{Difference, text};
use crate::oracle::outcomes::GIVES;

/// Whether the template of this node, or the one around it, has an expression that Argo misreads.
pub fn misread_at(sides: &Sides, subject: &str) -> Option<Reason> {
    let mut settings = sides.case.workflow["spec"].clone();
    settings["templates"].take();
    let own = sides.templates_of(subject).chain([&settings]);
    own.into_iter().find_map(|template| {
        misread::reason(sides.case, template)
            .or_else(|| reads_emptied_output(sides, template).then_some(EMPTIED_OUTPUTS))
    })
}

/// Whether this template reads an output that a failed step with an exit hook left unwritten.
fn reads_emptied_output(sides: &Sides, template: &Value) -> bool {
    let hooked = sides
        .argo
        .subjects()
        .filter_map(|it| it.strip_suffix(".onExit"))
        .filter(|it| sides.argo.get(it, "phase") == "Failed");
    hooked.into_iter().any(|step| {
        let mut names = list(sides.argo.get(step, "outputs.parameters")).iter().map(text);
        names.any(|name| {
            sides.argo.get(step, &format!("outputs.parameters[{name}].value")).is_null()
                && misread::reads_output(template, name)
        })
    })
}

/// Whether this is an item that Argo left out of a loop of tasks in which a hook ran.
pub fn has_missed_item(
    sides: &Sides,
    Difference { subject, field, argo, .. }: &Difference,
) -> Option<Reason> {
    if !field.is_empty() || !argo.is_null() {
        return None;
    }
    let name = subject.strip_prefix("node ")?;
    let (group, _) = subject.rsplit_once('(')?;
    let has_hook =
        sides.argo.subjects().any(|it| it.starts_with(&format!("{group}(0:")) && it.ends_with(").onExit"));
    if has_hook { sides.is_hook_of_tasks(&format!("{name}.onExit")) } else { None }
}

/// Whether a pod under Argo gave as its output a tag that Argo had left unresolved.
pub fn has_passed_on_tag(sides: &Sides, differences: &[Difference]) -> Option<Reason> {
    let mut outputs = differences.iter().filter(|it| it.field.starts_with(&format!("annotations[{GIVES}")));
    outputs.any(|it| local::shows_chained_tag(sides, it)).then_some(CHAINED)
}

/// Whether Argo made another attempt after one that succeeded.
pub fn has_run_again(sides: &Sides) -> Option<Reason> {
    let mut firsts = sides.argo.subjects().filter(|it| sides.argo.get(it, "phase") == "Succeeded");
    let has_second = |first: &str| {
        first
            .strip_suffix("(0)")
            .is_some_and(|it| sides.argo.get(&format!("{it}(1)"), "nodeFlag.retried") == true)
    };
    firsts.any(has_second).then_some(RUN_AGAIN)
}
