//! The Workflow itself: its metadata, its parameters, what it says of all pods, and its exit handler.

use serde_json::{Value, json};

use super::calls::{group_template, make_hook};
use super::pods::pod_template;
use super::values::{Kind, Variable};
use super::{Caller, Draft, push};

pub(super) fn make_metadata(draft: &mut Draft) -> Value {
    let mut metadata = json!({"name": draft.name});
    for name in ["name", "namespace", "mainEntrypoint"] {
        if draft.dice.percent(30) {
            draft.globals.push(Variable::new(format!("workflow.{name}"), Kind::Text));
        }
    }
    for (field, kind) in [("labels", Kind::Word), ("annotations", Kind::Text)] {
        if draft.dice.percent(20) {
            metadata[field]["team"] = draft.dice.literal(kind).into();
            draft.globals.push(Variable::new(format!("workflow.{field}.team"), kind));
        }
    }
    metadata
}

pub(super) fn make_spec(draft: &mut Draft) -> Value {
    let mut spec = json!({});
    for _ in 0..=draft.dice.below(3) {
        let (name, kind) = (draft.fresh("g"), draft.dice.kind());
        let mut parameter = json!({"name": name});
        match draft.dice.below(20) {
            0 => parameter["valueFrom"] = draft.setting(kind),
            1 => parameter["value"] = draft.dice.text(kind, &draft.globals).into(),
            _ => parameter["value"] = draft.dice.literal(kind).into(),
        }
        if draft.dice.percent(10) {
            parameter["description"] = "a <b>".into();
        }
        push(&mut spec["arguments"]["parameters"], parameter);
        draft.globals.push(Variable::new(format!("workflow.parameters.{name}"), kind));
    }
    if draft.dice.percent(10) {
        let name = draft.dice.pick(&["workflow.parameters", "workflow.parameters.json"]);
        draft.globals.insert(0, Variable::new(name, Kind::Text));
    }
    add_pod_settings(draft, &mut spec);

    let caller = Caller { depth: 0, times: 1, is_certain: true, in_library: false };
    let entry = group_template(draft, caller);
    for input in entry.inputs.iter().filter(|input| !input.may_be_absent) {
        let argument = json!({"name": input.name, "value": draft.dice.literal(input.kind)});
        push(&mut spec["arguments"]["parameters"], argument);
    }
    let may_fail = entry.may_fail;
    spec["entrypoint"] = draft.define(entry.template, false).into();
    if draft.dice.percent(20) {
        add_exit_handler(draft, &mut spec, may_fail);
    }
    spec["templates"] = std::mem::take(&mut draft.templates).into();
    spec
}

/// What the workflow says of all its pods.
fn add_pod_settings(draft: &mut Draft, spec: &mut Value) {
    let mut scope = draft.globals.clone();
    if draft.dice.percent(15) {
        let name = draft.fresh("v");
        let claim = format!("claim-{}", draft.dice.text(Kind::Word, &scope));
        spec["volumes"] = json!([{"name": name, "persistentVolumeClaim": {"claimName": claim}}]);
        draft.volumes.push(name);
    }
    if draft.dice.percent(8) {
        spec["nodeSelector"]["pool"] = draft.dice.text(Kind::Word, &scope).into();
    }
    if draft.dice.percent(5) {
        spec["serviceAccountName"] = format!("account-{}", draft.dice.text(Kind::Word, &scope)).into();
    }
    if draft.dice.percent(5) {
        let variable = json!({"name": "DEFAULT", "value": draft.dice.text(Kind::Text, &scope)});
        spec["templateDefaults"] = json!({"container": {"name": "", "env": [variable]}});
    }
    scope.push(Variable::new("pod.name", Kind::Text));
    if draft.dice.percent(10) {
        spec["podMetadata"]["annotations"]["all"] = draft.dice.text(Kind::Text, &scope).into();
    }
    if draft.dice.percent(6) {
        spec["podSpecPatch"] = format!("hostname: h-{}", draft.dice.text(Kind::Word, &scope)).into();
    }
}

fn add_exit_handler(draft: &mut Draft, spec: &mut Value, may_fail: bool) {
    let status = Variable::new("workflow.status", Kind::Text);
    let mut scope = draft.globals.clone();
    if !may_fail {
        scope.extend_from_slice(&draft.exported);
    }
    scope.push(status);
    let caller = Caller { depth: 1, times: 1, is_certain: false, in_library: false };
    if draft.dice.percent(50) {
        let handler = pod_template(draft, caller, &scope, false);
        for input in handler.inputs.iter().filter(|input| !input.may_be_absent) {
            let argument = json!({"name": input.name, "value": draft.dice.literal(input.kind)});
            push(&mut spec["arguments"]["parameters"], argument);
        }
        spec["onExit"] = draft.define(handler.template, false).into();
    } else {
        spec["hooks"]["exit"] = make_hook(draft, caller, &scope);
        if draft.dice.percent(30) {
            spec["hooks"]["exit"]["expression"] = "workflow.status == 'Failed'".into();
        }
    }
}
