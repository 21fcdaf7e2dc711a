//! The examples that cannot be compared, and the differences that are meant.
//!
//! There are three sorts of [`reasons`], by how much they excuse: [`local`], [`stopped`] and [`astray`].

mod astray;
mod local;
mod misread;
mod reasons;
mod stopped;

use serde_json::Value;

use self::reasons::*;
use super::case::Case;
use super::facts::{Difference, Facts, list, text};

/// Examples by the beginning of their names, and why they are left out.
pub const LEFT_OUT: [(&str, &str); 9] = [
    ("fun-with-gifs", "Kubernetes refuses one of its labels"),
    ("synchronization-db-", "Argo's controller would need a database"),
    ("fibonacci-seq-conditional-param", "its recursion ends only on computed outputs"),
    ("variables-showcase", "it prints the time, and a `workflow.status` that depends on timing in Argo"),
    // The rest are of Argo's `test/e2e`.
    ("synchronization/db-", "Argo's controller would need a database"),
    ("lintfail/malformed-spec", "Argo's controller crashes on it, unless its CRD keeps it out"),
    ("testdata/malformed/", "Argo's controller crashes on it, unless its CRD keeps it out"),
    ("expectedfailures/large-workflow", "its task is too large to be in Tiphys' pod, where it would be read"),
    ("functional/loop-sequence-many-long-pods", "Tiphys' status is an excerpt at this size"),
];

/// A file of Argo's `test/e2e` that is broken on purpose.
pub const NOT_YAML: [&str; 1] = ["smoke/basic-invalid.yaml"];

pub struct Sides<'a> {
    pub case: &'a Case,
    pub argo: &'a Facts,
    pub tiphys: &'a Facts,
}

impl Sides<'_> {
    /// For each difference, why it is meant, if it is.
    pub fn reasons(&self, differences: &[Difference]) -> Vec<Option<Reason>> {
        let gave_up = stopped::why_one_gave_up(self);
        let reason = |it| {
            local::of_field(self, it)
                .or_else(|| local::of_hook(self, it))
                .or_else(|| local::of_missed_hook(self, it))
                .or_else(|| local::of_failed_start(self, it))
                .or_else(|| local::of_item_after_error(self, it))
                .or(if self.both_ran(it) { None } else { gave_up })
        };
        let mut reasons: Vec<_> = differences.iter().map(reason).collect();
        // An inner node's progress is a sum over the graph, so it differs if that does.
        let of_graph = differences.iter().zip(&reasons).find_map(|(difference, reason)| {
            if ["", "children", "phase"].contains(&difference.field.as_str()) { *reason } else { None }
        });
        for (difference, reason) in differences.iter().zip(&mut reasons) {
            if difference.field == "progress" && self.argo.get(&difference.subject, "type") != "Pod" {
                *reason = reason.or(of_graph);
            }
        }
        let mut others = differences.iter().zip(&reasons).filter(|(_, reason)| reason.is_none());
        let misread = others.find_map(|(difference, _)| {
            astray::misread_at(self, &difference.subject)
                .or_else(|| astray::has_passed_on_tag(self, differences))
                .or_else(|| astray::has_run_again(self))
                .or_else(|| astray::has_missed_item(self, difference))
        });
        reasons.into_iter().map(|reason| reason.or(misread)).collect()
    }

    fn is_daemon(&self, node: &str) -> bool {
        self.template(node).map_or_else(|| self.mentions(node, r#""daemon":true"#), |it| it["daemon"] == true)
    }

    /// Whether this node is a hook of a loop of tasks, or of one of its items.
    fn is_hook_of_tasks(&self, name: &str) -> Option<Reason> {
        let owner = format!("node {}", owner_of_hook(name)?);
        let is_group = |subject: &str| self.tiphys.get(subject, "type") == "TaskGroup";
        let is_item = |group: &str| {
            owner.strip_prefix(group).is_some_and(|rest| rest.starts_with('(') && rest.ends_with(')'))
        };
        let boundary = self.tiphys.get(&owner, "boundaryID");
        let mut groups =
            self.tiphys.subjects().filter(|it| is_group(it) && self.tiphys.get(it, "boundaryID") == boundary);
        groups.any(|group| group == owner || is_item(group)).then_some(HOOKS_OF_TASKS)
    }

    /// Whether the difference is in what a pod was given or gave, on both sides. An exit handler is told how
    /// the run has ended.
    fn both_ran(&self, Difference { subject, field, .. }: &Difference) -> bool {
        let name = subject.split_once(' ').map_or("", |(_, name)| name);
        let has_pod = |facts: &Facts| facts.fields(&format!("pod {name}")).next().is_some();
        let has_ended =
            ["Succeeded", "Failed"].contains(&text(self.argo.get(&format!("node {name}"), "phase")));
        let is_value = subject.starts_with("pod ")
            || (has_ended && (field.starts_with("inputs") || field.starts_with("outputs")));
        is_value && has_pod(self.argo) && has_pod(self.tiphys) && !name.starts_with("@.onExit")
    }

    fn mentions(&self, subject: &str, part: &str) -> bool {
        self.templates_of(subject).any(|template| template.to_string().contains(part))
    }

    /// The node's own, and that of its boundary, which has its arguments and may have it inline.
    fn templates_of(&self, subject: &str) -> impl Iterator<Item = &Value> {
        let node = format!("node {}", subject.split_once(' ').map_or("@", |(_, name)| name));
        let boundary = self.either(&node, "boundaryID")[0].as_str().map(|name| format!("node {name}"));
        self.template(&node).into_iter().chain(boundary.and_then(|it| self.template(&it)))
    }

    fn template(&self, node: &str) -> Option<&Value> {
        let names = ["templateName", "templateRef.template"].map(|field| self.either(node, field));
        self.templates().find(|template| names.contains(&&template["name"]))
    }

    fn templates(&self) -> impl Iterator<Item = &Value> {
        [&self.case.workflow]
            .into_iter()
            .chain(&self.case.definitions)
            .flat_map(|it| list(&it["spec"]["templates"]))
    }

    fn either(&self, subject: &str, field: &str) -> &Value {
        Some(self.argo.get(subject, field))
            .filter(|it| !it.is_null())
            .unwrap_or(self.tiphys.get(subject, field))
    }
}

/// The name of the step or task whose hook this is.
fn owner_of_hook(name: &str) -> Option<&str> {
    let owner =
        name.strip_suffix(".onExit").or_else(|| name.rsplit_once(".hooks.").map(|(owner, _)| owner))?;
    (owner != "@").then_some(owner)
}

#[cfg(test)]
mod tests;
