//! The runs that one side gives up on. Only the pods that both made can then be compared.

use serde_json::Value;

use super::reasons::*;
use super::{Sides, list, misread};
use crate::oracle::facts::{Facts, WORDING, WORKFLOW, text};

/// The parts of a message with which Argo gives up. The first match counts.
const GIVING_UP: &[(&[&str], Reason)] = &[
    (&["Max parallelism reached"], HOOK_WITHOUT_ROOM),
    (&["displayName must match"], DISPLAY_NAME),
    (&["failed to get a template"], INLINE_LOOP),
    (&["unable to evaluate expression 'steps", "cannot fetch status"], HOOK_ON_LOOP),
    (&["unknown name workflow"], GLOBALS_IN_OUTPUT),
    (&["cannot fetch", "from <nil>", "workflow."], GLOBALS_IN_OUTPUT),
    (&["cannot fetch result from <nil>"], SKIPPED_RESULT),
    (&["cannot fetch", "from <nil>", ".outputs.artifacts"], SKIPPED_RESULT),
    (&["Unable to resolve: ", ".outputs.result"], SKIPPED_RESULT),
    (&["cannot fetch", "from <nil>", ".outputs."], EMPTY_LOOP),
    (&["invalid operation: int(string)", ".outputs."], EMPTY_LOOP),
    (&["Unable to resolve: ", ".outputs."], EMPTY_LOOP),
    (&["unable to resolve", "artifact storage is not configured"], SKIPPED_RESULT),
    (&["failed to evaluate expression: unexpected token"], REPARSED),
    (&["failed to evaluate expression: invalid char escape"], REPARSED),
    (&["failed to evaluate expression: literal not terminated"], REPARSED),
    (&["failed to evaluate expression: unrecognized character"], REPARSED),
    (&["invalid character", "after array element"], REPARSED),
    (&["invalid character", "in string literal"], REPARSED),
    (&["invalid character", "after object key:value pair"], REPARSED),
    (&["inputs.artifacts.", " was not supplied"], OPTIONAL_ARTIFACT),
    (&["missing location information"], OPTIONAL_ARTIFACT),
    (&["is invalid", "Invalid value", "{{steps"], HOOK_ARGUMENT),
    (&["is invalid", "Invalid value", "{{tasks"], HOOK_ARGUMENT),
    (&["is invalid", "Invalid value", "{{="], HOOK_ARGUMENT),
    (&["failed to unmarshall JSON expression"], REPARSED),
    (&["is invalid", "volumeMounts[0].name: Not found"], MEMBER_VOLUME),
];

type Sign = fn(&Sides) -> bool;

/// The reasons that no message of Argo's tells.
const SIGNS: [(Sign, Reason); 7] = [
    (daemon_inherits_failure, LAST_DAEMON),
    (fails_on_no_items, NO_ITEMS),
    (fails_on_hook_of_loop, HOOK_OF_LOOP),
    (hides_failure, HIDDEN_FAILURE),
    (inherits_failure, INHERITED_FAILURE),
    (misses_older_semaphore, OLDER_SPELLING),
    (patches_without_optional_input, OPTIONAL_INPUT),
];

pub fn why_one_gave_up(sides: &Sides) -> Option<Reason> {
    let found = GIVING_UP.iter().find(|(parts, _)| said(sides.argo, parts)).map(|(_, reason)| *reason);
    let found = found.or_else(|| {
        let mut messages = sides.argo.subjects().map(|subject| text(sides.argo.get(subject, WORDING)));
        messages.find_map(|message| why_name_is_refused(message).or_else(|| why_unresolved(sides, message)))
    });
    let is_running = |facts: &Facts| facts.get(WORKFLOW, "phase") == "Running";
    let mut waited_for = sides.argo.subjects().filter(|subject| {
        sides.argo.get(subject, "type") == "Pod"
            && ["Pending", "Running"].contains(&text(sides.argo.get(subject, "phase")))
            && sides.argo.get(subject, "daemoned").is_null()
    });
    let stuck = match waited_for.next() {
        None => why_it_waits(sides),
        Some(node) if sides.is_daemon(node) && sides.template(node).is_none() => Some(INLINE_DAEMON),
        Some(node) => sides.is_hook_of_tasks(node.trim_start_matches("node ")),
    };
    let refused = said(sides.tiphys, &["invalid spec", "Tiphys does not support"]).then_some(REFUSED);
    let has_ended = !["Running", "Panicked"].contains(&text(sides.tiphys.get(WORKFLOW, "phase")));
    if is_running(sides.argo) && is_running(sides.tiphys) {
        return has_daemon_in_only_place(sides, sides.tiphys).then_some(DAEMON_BLOCKS);
    }
    let has_failed = ["Failed", "Error"].contains(&text(sides.argo.get(WORKFLOW, "phase")));
    let refused = refused.or((has_failed && said(sides.tiphys, &["invalid spec"])).then_some(REFUSED_EARLY));
    let shown = || SIGNS.iter().find(|(shows, _)| shows(sides)).map(|(_, reason)| *reason);
    let stuck = if is_running(sides.argo) { stuck } else { None };
    if has_ended { refused.or(found).or_else(shown).or(stuck) } else { None }
}

/// Whether one message has all these parts.
fn said(facts: &Facts, parts: &[&str]) -> bool {
    facts.subjects().any(|subject| parts.iter().all(|part| text(facts.get(subject, WORDING)).contains(part)))
}

/// Whether Tiphys failed for want of the ConfigMap of a semaphore that Argo does not read.
fn misses_older_semaphore(sides: &Sides) -> bool {
    let mut maps = sides
        .templates()
        .filter_map(|template| template["synchronization"]["semaphore"]["configMapKeyRef"]["name"].as_str());
    maps.any(|name| ["does not exist", "not found"].iter().any(|cause| said(sides.tiphys, &[name, cause])))
}

/// Whether Argo failed a DAG for a pod that leads to a daemon, which has no phase of its own yet.
fn daemon_inherits_failure(sides: &Sides) -> bool {
    let node = |name: &Value| format!("node {}", text(name));
    sides.argo.subjects().filter(|it| sides.argo.get(it, "phase") == "Failed").any(|failed| {
        list(sides.argo.get(failed, "children")).iter().map(node).any(|child| {
            let dag = node(&sides.argo.get(&child, "boundaryID")[0]);
            sides.is_daemon(&child)
                && sides.argo.get(&dag, "type") == "DAG"
                && sides.argo.get(&dag, "phase") == "Failed"
                && sides.tiphys.get(&dag, "phase") != "Failed"
        })
    })
}

/// Argo checks the names of steps and outputs after two rounds of substitution, and with no ConfigMap read.
fn why_name_is_refused(message: &str) -> Option<Reason> {
    let (_, rest) = message.strip_prefix("invalid spec")?.split_once("].name")?;
    let (name, _) = rest.rsplit_once("' is invalid")?;
    let reads_parameter = |tag: &str| tag.contains("inputs.parameters") || tag.contains("workflow.");
    misread::tags(name).any(reads_parameter).then_some(TAGGED_NAME)
}

fn unresolved_variable(message: &str) -> Option<&str> {
    match message.rsplit_once("failed to resolve {{") {
        Some((_, tag)) => tag.split('}').next().map(str::trim),
        None => message.rsplit_once("failed to evaluate expression: ")?.1.strip_suffix(" is missing"),
    }
}

/// Whether Argo could not expand a loop for want of an output that its hook reads. Without a loop it looks at a
/// hook's arguments only as the hook starts, and takes an input's default.
fn fails_on_hook_of_loop(sides: &Sides) -> bool {
    let mut unstarted = sides.argo.subjects().filter(|it| {
        ["Skipped", "StepGroup"].contains(&text(sides.argo.get(it, "type")))
            && sides.tiphys.get(it, "phase") != "Error"
    });
    unstarted.any(|node| {
        let message = text(sides.argo.get(node, WORDING));
        let absent = message.strip_prefix("unable to substitute {{").and_then(|rest| rest.split('}').next());
        let output =
            absent.map(str::trim).or(unresolved_variable(message)).filter(|it| it.contains(".outputs."));
        output.is_some_and(|it| {
            sides.templates_of(node).any(|template| misread::is_read_by_hook_of_loop(template, it))
        })
    })
}

/// Argo insists on some variables before they exist, and on tags that are not its own.
fn why_unresolved(sides: &Sides, message: &str) -> Option<Reason> {
    let name = unresolved_variable(message)?;
    let root = name.split('.').next().unwrap_or_default();
    let inline = || sides.templates().flat_map(|template| misread::fields(template, "inline"));
    let spec = &sides.case.workflow["spec"];
    match root {
        "inputs" | "outputs" | "pod" if inline().any(|it| it.to_string().contains(&format!("{root}."))) => {
            Some(INLINE_TAG)
        }
        "pod" if format!("{}{}", spec["podMetadata"], spec["podSpecPatch"]).contains("pod.name") => {
            Some(POD_NAME)
        }
        "steps" | "tasks" if message.starts_with("invalid spec") => {
            sides.templates().any(|it| misread::is_read_by_own_hook(it, name)).then_some(HOOK_ARGUMENT)
        }
        "steps" | "tasks" if name.contains(".outputs.result") && reads_missing_output(sides) => {
            Some(SKIPPED_RESULT)
        }
        _ if came_as_data(sides, name) => Some(FOREIGN_TAG),
        "inputs" | "outputs" | "pod" | "steps" | "tasks" | "workflow" | "item" => None,
        _ => Some(FOREIGN_TAG),
    }
}

/// Whether an output or its default holds a tag with this variable, which is then none of the reader's.
fn came_as_data(sides: &Sides, name: &str) -> bool {
    let fields = sides.argo.subjects().flat_map(|subject| sides.argo.fields(subject));
    let given = fields.filter(|(field, _)| field.starts_with("outputs.")).map(|(_, value)| value);
    let defaults = sides.templates().flat_map(|template| misread::fields(&template["outputs"], "default"));
    given
        .chain(defaults)
        .map(text)
        .any(|value| misread::tags(value).any(|tag| misread::with_dots(tag).contains(name)))
}

/// Argo is still Running, and has no pod to wait for.
fn why_it_waits(sides: &Sides) -> Option<Reason> {
    let mut inline = sides.templates().flat_map(|template| misread::fields(template, "inline"));
    let reads_name =
        inline.any(|it| ["steps.name", "tasks.name"].iter().any(|name| it.to_string().contains(name)));
    (reads_missing_output(sides).then_some(NEVER_CAME))
        .or(has_daemon_in_only_place(sides, sides.argo).then_some(DAEMON_BLOCKS))
        .or(reads_name.then_some(INLINE_TAG))
}

fn has_daemon_in_only_place(sides: &Sides, side: &Facts) -> bool {
    let mut daemons = side.subjects().filter(|it| side.get(it, "daemoned") == true);
    daemons.any(|it| sides.mentions(it, r#""parallelism":1"#))
}

/// Whether a template reads the outputs of one of its steps that has not succeeded under Argo.
fn reads_missing_output(sides: &Sides) -> bool {
    let is_unsuccessful = |node: &&str| {
        ["Failed", "Error", "Skipped", "Omitted"].contains(&text(sides.argo.get(node, "phase")))
    };
    sides.argo.subjects().filter(is_unsuccessful).any(|node| {
        let step = text(sides.argo.get(node, "displayName")).split('(').next().unwrap_or_default();
        [".outputs", "'].outputs"].iter().any(|rest| sides.mentions(node, &format!("{step}{rest}")))
    })
}

/// Whether Argo forgot a failed task, as the Omitted one after it follows a node that has not failed: the
/// exit hook of a Retry node, or the last step of a template whose outputs failed.
fn hides_failure(sides: &Sides) -> bool {
    let node = |name: &Value| format!("node {}", text(name));
    let has_failed = |side: &Facts, it: &str| ["Failed", "Error"].contains(&text(side.get(it, "phase")));
    sides.argo.subjects().filter(|task| has_failed(sides.argo, task)).any(|task| {
        let dag = node(&sides.argo.get(task, "boundaryID")[0]);
        let mut parts =
            sides.argo.subjects().filter(|it| it.starts_with(task) && !has_failed(sides.argo, it));
        sides.argo.get(&dag, "phase") != sides.tiphys.get(&dag, "phase")
            && has_failed(sides.tiphys, &dag)
            && parts.any(|part| {
                list(sides.argo.get(part, "children")).iter().map(node).any(|next| {
                    sides.argo.get(&next, "phase") == "Omitted"
                        && node(&sides.argo.get(&next, "boundaryID")[0]) == dag
                })
            })
    })
}

/// Whether Argo, in patching a pod, missed an input artifact that Tiphys knows to be optional.
fn patches_without_optional_input(sides: &Sides) -> bool {
    sides.argo.subjects().any(|pod| {
        let mut optional =
            sides.tiphys.fields(pod).map(|(field, _)| field).filter(|it| it.ends_with("].optional"));
        text(sides.argo.get(pod, WORDING)).contains("Failed to substitute the PodSpecPatch")
            && optional.any(|field| sides.argo.get(pod, field).is_null())
    })
}

/// Whether Argo failed where Tiphys has a loop with no items.
fn fails_on_no_items(sides: &Sides) -> bool {
    let empty =
        sides.tiphys.subjects().filter(|it| sides.tiphys.get(it, "message") == "Skipped, empty params");
    empty.flat_map(|it| [Some(it), it.rsplit_once('.').map(|(group, _)| group)]).flatten().any(|it| {
        sides.argo.get(it, "phase") == "Error"
            && ["Skipped", "StepGroup"].contains(&text(sides.argo.get(it, "type")))
            && sides.tiphys.get(it, "phase") != "Error"
    })
}

/// Whether Argo failed a DAG for a pod that leads to a task which did not run, from a template that succeeded.
fn inherits_failure(sides: &Sides) -> bool {
    let phase = |name: &Value| text(sides.argo.get(&format!("node {}", text(name)), "phase"));
    sides.argo.subjects().filter(|it| sides.argo.get(it, "phase") == "Failed").any(|failed| {
        phase(&sides.argo.get(failed, "boundaryID")[0]) == "Succeeded"
            && list(sides.argo.get(failed, "children")).iter().any(|child| {
                let dag = &sides.argo.get(&format!("node {}", text(child)), "boundaryID")[0];
                ["Skipped", "Omitted"].contains(&phase(child))
                    && phase(dag) == "Failed"
                    && sides.tiphys.get(&format!("node {}", text(dag)), "phase") != "Failed"
            })
    })
}
