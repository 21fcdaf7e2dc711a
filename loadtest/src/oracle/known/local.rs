//! The differences that are confined to one field, one hook or one step that could not start.

use serde_json::Value;

use super::reasons::*;
use super::{Sides, list, misread, owner_of_hook};
use crate::oracle::facts::{Difference, Facts, WORDING, WORKFLOW, text};

pub fn of_field(sides: &Sides, difference: &Difference) -> Option<Reason> {
    let Difference { subject, field, argo, tiphys } = difference;
    let node = subject.replacen("pod ", "node ", 1);
    match field.as_str() {
        "outboundNodes" if is_subset(difference) && lacks_outbound_nodes(sides, subject) => {
            Some(OUTBOUND_NODES)
        }
        "outputs.exitCode" | "taskResultSynced" if argo.is_null() && sides.is_daemon(subject) => {
            Some(DAEMON_EXIT_CODE)
        }
        "displayName"
            if sides.mentions(subject, "/display-name")
                && [argo, tiphys].iter().any(|it| subject.ends_with(text(it))) =>
        {
            Some(DISPLAY_NAME)
        }
        "finishedAt" if argo.is_null() && sides.argo.get(subject, WORDING) == "Workflow operation error" => {
            Some(FINISHED_AT)
        }
        "artifactGCStatus" if tiphys.is_null() => Some(GC_STATUS),
        "activeDeadlineSeconds" if has_time_limit(sides, subject) => Some(POD_DEADLINE),
        "" | "taskResultSynced" if argo.is_null() && sides.argo.get(&node, "type") == "HTTP" => {
            Some(HTTP_POD)
        }
        "" if argo.is_null()
            && node.starts_with("node @.onExit")
            && sides.argo.get("node @", "phase") == "Error" =>
        {
            Some(HANDLER_AFTER_ERROR)
        }
        _ if field.starts_with("outputs.parameters[")
            && argo.is_null()
            && follows_missing_output(sides, difference) =>
        {
            Some(LATER_DEFAULTS)
        }
        _ if field.starts_with("outputs.artifacts[")
            && argo.is_null()
            && is_in_own_archive(sides, difference) =>
        {
            Some(OWN_ARCHIVE)
        }
        _ if argo.is_null() && is_optional_and_missing(sides, difference) => Some(OPTIONAL_INPUT),
        _ if subject == WORKFLOW && field.starts_with("outputs.") && exports_more(sides, difference) => {
            Some(DAG_EXPORTS)
        }
        _ if field.ends_with("/node-name]") && misread::fills(text(tiphys), text(argo), &|_| true) => {
            Some(TAGGED_ITEM)
        }
        _ if shows_chained_tag(sides, difference) => Some(CHAINED),
        _ => None,
    }
}

/// Whether Argo has Tiphys' text but for tags that got there as part of an input or a path.
pub fn shows_chained_tag(sides: &Sides, Difference { argo, tiphys, .. }: &Difference) -> bool {
    let is_chained = |tag: &str| sides.templates().any(|template| misread::is_chained(template, tag));
    let fits = |(argo, tiphys): (&Value, &Value)| {
        argo == tiphys || misread::fills(text(argo), text(tiphys), &is_chained)
    };
    match (argo, tiphys) {
        (Value::Array(argo), Value::Array(tiphys)) => {
            argo.len() == tiphys.len() && argo.iter().zip(tiphys).all(fits)
        }
        pair => fits(pair),
    }
}

/// Whether Argo gives none to this node, or to one inside it, which `failFast` has ended.
fn lacks_outbound_nodes(sides: &Sides, node: &str) -> bool {
    sides.argo.subjects().filter(|it| it.starts_with(node)).any(|it| {
        ["Steps", "DAG"].contains(&text(sides.argo.get(it, "type")))
            && text(sides.argo.get(it, WORDING)).contains("failFast")
            && sides.argo.get(it, "outboundNodes").is_null()
    })
}

/// Whether this is the `optional` of an input artifact that has nothing but its path in Argo.
fn is_optional_and_missing(sides: &Sides, Difference { subject, field, .. }: &Difference) -> bool {
    let input = field.strip_suffix("optional").filter(|input| input.starts_with("inputs.artifacts["));
    input.is_some_and(|input| {
        sides.argo.fields(subject).filter_map(|(field, _)| field.strip_prefix(input)).eq(["path"])
    })
}

/// Whether this is a setting of the bucket in the `archiveLocation` of the node's template.
fn is_in_own_archive(sides: &Sides, Difference { subject, field, tiphys, .. }: &Difference) -> bool {
    let setting = field.split_once("].").map(|(_, setting)| format!("/{}", setting.replace('.', "/")));
    let template = sides.template(subject).zip(setting);
    template.is_some_and(|(template, setting)| template["archiveLocation"].pointer(&setting) == Some(tiphys))
}

/// Whether its pod's deadline is what is left of some other time.
fn has_time_limit(sides: &Sides, subject: &str) -> bool {
    !sides.case.workflow["spec"]["activeDeadlineSeconds"].is_null()
        || !sides.case.workflow["spec"]["templateDefaults"]["timeout"].is_null()
        || [r#""timeout""#, "maxDuration"].iter().any(|field| sides.mentions(subject, field))
}

/// Whether this is an output of a failed pod, and an earlier one has no value on either side.
fn follows_missing_output(sides: &Sides, Difference { subject, field, .. }: &Difference) -> bool {
    let names = list(sides.argo.get(subject, "outputs.parameters")).iter();
    let mut earlier =
        names.map(|name| format!("outputs.parameters[{}].value", text(name))).take_while(|it| it != field);
    field.ends_with("].value")
        && sides.argo.get(subject, "phase") == "Failed"
        && earlier.any(|it| sides.either(subject, &it).is_null())
}

/// Whether Tiphys has all of Argo's global outputs, and besides them only those of DAGs.
fn exports_more(sides: &Sides, Difference { field, argo, tiphys, .. }: &Difference) -> bool {
    let is_of_dag = |name: &str| {
        let dags = sides.templates().filter(|template| template["dag"].is_object());
        dags.flat_map(|dag| list(&dag["outputs"]["parameters"])).any(|output| output["globalName"] == name)
    };
    match field.split(['[', ']']).nth(1) {
        Some(name) => argo.is_null() && is_of_dag(name),
        None => {
            let shared =
                list(tiphys).iter().filter(|name| list(argo).contains(name) || !is_of_dag(text(name)));
            shared.eq(list(argo))
        }
    }
}

/// The difference is in a hook of a step or a task, or in an edge to one.
pub fn of_hook(sides: &Sides, Difference { subject, field, argo, tiphys }: &Difference) -> Option<Reason> {
    let name = subject.split_once(' ')?.1;
    if ["children", "outboundNodes"].contains(&field.as_str()) {
        let mut unshared = list(argo)
            .iter()
            .chain(list(tiphys))
            .filter(|it| !list(argo).contains(it) || !list(tiphys).contains(it));
        let first =
            sides.is_hook_of_tasks(name).or_else(|| sides.is_hook_of_tasks(text(unshared.next()?)))?;
        return (sides.is_hook_of_tasks(name).is_some()
            || unshared.all(|it| sides.is_hook_of_tasks(text(it)).is_some()))
        .then_some(first);
    }
    if field.is_empty() {
        return sides.is_hook_of_tasks(name);
    }
    let owner = owner_of_hook(name)?;
    let boundary = sides.templates_of(subject).last()?;
    let node = format!("node {name}");
    let mut inputs = sides.argo.fields(&node).filter(|(field, _)| field.starts_with("inputs."));
    let is_renamed = sides.mentions(&format!("node {owner}"), "/display-name");
    let is_of_step = |tag: &str| tag.contains(".outputs.") || (is_renamed && tag.contains(".status"));
    let got_tag = inputs.any(|(_, value)| misread::tags(text(value)).any(is_of_step));
    (got_tag || misread::has_hook_that_reads_its_step(boundary, owner)).then_some(HOOK_ARGUMENT)
}

/// The difference is a hook of a task that only Tiphys has run, or an edge that the hook has moved.
pub fn of_missed_hook(
    sides: &Sides,
    Difference { subject, field, argo, tiphys }: &Difference,
) -> Option<Reason> {
    let name = subject.split_once(' ')?.1;
    let nodes = sides.tiphys.subjects().filter(|it| sides.argo.get(it, "phase").is_null());
    nodes.filter_map(|it| it.strip_prefix("node ")).find_map(|hook| {
        let task = owner_of_hook(hook)?;
        let is_caused = match field.as_str() {
            "" => name == hook,
            "children" | "outboundNodes" => {
                // What follows a Retry node hangs from its hook, or else from its last attempt.
                let is_attempt = name.strip_prefix(task).is_some_and(|rest| rest.starts_with('('));
                let followers = list(sides.tiphys.get(&format!("node {hook}"), "children"));
                list(tiphys).contains(&hook.into())
                    || (is_attempt && tiphys.is_null() && list(argo) == followers)
            }
            _ => false,
        };
        if is_caused { why_hook_is_missed(sides, hook, task) } else { None }
    })
}

/// Argo comes back to a task that has ended only on its way to a later one that has not.
fn why_hook_is_missed(sides: &Sides, hook: &str, task: &str) -> Option<Reason> {
    let node = format!("node {task}");
    if hook.ends_with(".onExit") {
        return text(sides.argo.get(&node, WORDING)).contains("' errored: ").then_some(HOOK_OF_ERROR);
    }
    let (dag, name) = task.rsplit_once('.')?;
    let needs_it = |it: &&Value| {
        let mut terms = text(&it["depends"]).split(|c: char| !c.is_alphanumeric() && c != '-');
        terms.any(|term| term == name) || list(&it["dependencies"]).contains(&name.into())
    };
    let tasks = list(&sides.templates_of(&node).last()?["dag"]["tasks"]);
    let followers: Vec<_> =
        tasks.iter().filter(needs_it).map(|it| format!("pod {dag}.{}", text(&it["name"]))).collect();
    let has_pod = |task: &str| sides.argo.subjects().any(|it| is_within(it, task));
    let is_missed = match text(sides.argo.get(&node, "type")) {
        "Pod" => false,
        // It ends in the pass that starts its followers, and a quick one has ended by the next.
        "Retry" => true,
        _ => !followers.iter().any(|it| has_pod(it)),
    };
    (is_missed && !followers.is_empty()).then_some(MISSED_HOOK)
}

fn is_within(name: &str, outer: &str) -> bool {
    name.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '(', '[']))
}

/// The difference is in, or at the edge of, a group or a task that could not start on either side.
pub fn of_failed_start(sides: &Sides, difference: &Difference) -> Option<Reason> {
    let node = difference.subject.replacen("pod ", "node ", 1);
    let mut failed = sides.argo.subjects().filter(|it| {
        ["StepGroup", "Skipped"].contains(&text(sides.argo.get(it, "type")))
            && [sides.argo, sides.tiphys].iter().all(|side| side.get(it, "phase") == "Error")
    });
    let is_export = node == WORKFLOW && difference.field.starts_with("outputs.") && is_subset(difference);
    let is_edge = is_export || ["children", "outboundNodes"].contains(&difference.field.as_str());
    // The error of a hook is the workflow's, where Argo has failed on its arguments before the step ran.
    let is_hooks_error = ["node @", WORKFLOW].contains(&node.as_str())
        && (&difference.argo, &difference.tiphys) == (&"Failed".into(), &"Error".into())
        && text(sides.tiphys.get(WORKFLOW, WORDING)).contains(".onExit: arguments.");
    (failed.any(|it| is_edge || is_hooks_error || is_within(&node, it)) && !sides.both_ran(difference))
        .then_some(CANNOT_START)
}

/// The difference is an item of a loop of tasks that Argo never made, as an earlier one ended in an error.
pub fn of_item_after_error(
    sides: &Sides,
    Difference { subject, field, argo, .. }: &Difference,
) -> Option<Reason> {
    if !field.is_empty() || !argo.is_null() {
        return None;
    }
    let node = subject.replacen("pod ", "node ", 1);
    let mut groups = sides.argo.subjects().filter(|it| sides.argo.get(it, "type") == "TaskGroup");
    let is_cut_short = |group: &str| {
        let items = |side: &Facts| {
            let children = list(side.get(group, "children")).iter().map(|it| format!("node {}", text(it)));
            children.filter(|it| is_within(it, group)).collect::<Vec<_>>()
        };
        let (made, all) = (items(sides.argo), items(sides.tiphys));
        let has_errored = |item: &String| {
            text(sides.argo.get(item, WORDING)).contains("' errored: ")
                && sides.tiphys.get(item, "phase") == "Error"
        };
        made.iter().any(has_errored) && all.iter().any(|item| !made.contains(item) && is_within(&node, item))
    };
    groups.any(is_cut_short).then_some(CANNOT_START)
}

/// Whether Argo has nothing here, or a part of Tiphys' list.
fn is_subset(Difference { argo, tiphys, .. }: &Difference) -> bool {
    argo.is_null() || argo.as_array().is_some_and(|items| items.iter().all(|it| list(tiphys).contains(it)))
}
