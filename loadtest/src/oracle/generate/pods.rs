//! Templates that run one pod. Its annotations say what it gives, so that depends on its inputs.

use serde_json::{Value, json};

use super::values::{Kind, Variable};
use super::{Callee, Caller, Draft, push};
use crate::kubelet::PREFIX;
use crate::oracle::outcomes::{EXITS, FAILS_EARLY, GIVES};

/// `outer` holds the variables that it sees besides its own. Only a step's pod has outputs and artifacts.
pub(super) fn pod_template(draft: &mut Draft, caller: Caller, outer: &[Variable], is_step: bool) -> Callee {
    draft.pods += caller.times;
    let mut scope = outer.to_vec();
    let mut callee = draft.with_inputs(&mut scope);
    for name in ["pod.name", "node.name", draft.dice.pick(&["steps.name", "tasks.name"])] {
        if draft.dice.percent(if name.ends_with("s.name") { 3 } else { 10 }) {
            scope.push(Variable::new(name, Kind::Text));
        }
    }
    if is_step {
        add_failures(draft, &mut callee, &mut scope, caller);
        add_artifacts(draft, &mut callee, &mut scope, caller);
        add_outputs(draft, &mut callee, &mut scope, caller);
    }
    add_containers(draft, &mut callee, &scope, is_step);
    add_placement(draft, &mut callee.template, &scope);
    if is_step && caller.is_certain && !callee.may_fail && draft.dice.percent(4) {
        let key = format!("k{}", draft.dice.text(Kind::Word, &scope));
        let cache = format!("{}-cache-{}", draft.name, draft.names);
        callee.template["memoize"] =
            json!({"key": key, "maxAge": "1h", "cache": {"configMap": {"name": cache}}});
    }
    callee
}

/// A pod that is only there for its address, or a pause that is over at once.
pub(super) fn waiting_template(draft: &mut Draft, is_daemon: bool) -> Callee {
    let mut scope = draft.globals.clone();
    let mut callee = draft.with_inputs(&mut scope);
    if is_daemon {
        draft.pods += 1;
        callee.template["daemon"] = true.into();
        callee.template["container"] = make_container(draft, &scope);
        callee.template["metadata"]["annotations"][format!("{PREFIX}running")] = "hold".into();
    } else {
        let number = draft.dice.variable(Kind::Number, &scope);
        let zero = number.map_or("0".into(), |it| format!("{{{{= asInt({}) * 0 }}}}", it.path()));
        callee.template["suspend"] = json!({"duration": zero});
    }
    callee
}

fn add_failures(draft: &mut Draft, callee: &mut Callee, scope: &mut Vec<Variable>, caller: Caller) {
    let exit = match draft.dice.below(100) {
        0..6 => "1".into(),
        6..9 => {
            callee.fails_early = true;
            FAILS_EARLY.to_string()
        }
        9..14 => match draft.dice.variable(Kind::Number, scope) {
            Some(number) => format!("{{{{= asInt({}) % 2 }}}}", number.path()),
            None => return,
        },
        14..26 => {
            draft.pods += caller.times;
            return add_retries(draft, callee, scope);
        }
        _ => return,
    };
    callee.may_fail = true;
    callee.template["metadata"]["annotations"][EXITS] = exit.into();
}

/// The first attempt fails, and the second may.
fn add_retries(draft: &mut Draft, callee: &mut Callee, scope: &mut Vec<Variable>) {
    let mut strategy = json!({"limit": "1"});
    match draft.dice.below(8) {
        0 => strategy["limit"] = draft.dice.text(Kind::Number, scope).into(),
        1 => strategy["expression"] = "lastRetry.exitCode == '1' && lastRetry.status == 'Failed'".into(),
        2 => strategy["expression"] = format!("'{}' != 'a'", draft.dice.text(Kind::Word, scope)).into(),
        3 => strategy["retryPolicy"] = draft.dice.pick(&["Always", "OnError"]).into(),
        _ => {}
    }
    let fails_again = draft.dice.percent(15);
    callee.may_fail = fails_again || strategy != json!({"limit": "1"});
    callee.template["retryStrategy"] = strategy;
    callee.template["metadata"]["annotations"][EXITS] =
        if fails_again { "1" } else { "{{= retries == '0' ? 1 : 0 }}" }.into();
    let last = draft.dice.pick(&["exitCode", "status", "message"]);
    scope.push(Variable::new(format!("lastRetry.{last}"), Kind::Text));
    scope.push(Variable::new("retries", Kind::Number));
}

fn add_artifacts(draft: &mut Draft, callee: &mut Callee, scope: &mut Vec<Variable>, caller: Caller) {
    if draft.dice.percent(15) {
        callee.takes_artifact = true;
        let mut artifact =
            json!({"name": "in", "path": format!("/in/{}", draft.dice.text(Kind::Word, scope))});
        if draft.dice.percent(40) {
            artifact["optional"] = true.into();
        }
        push(&mut callee.template["inputs"]["artifacts"], artifact);
        scope.push(Variable::new("inputs.artifacts.in.path", Kind::Text));
    }
    if draft.dice.percent(22) {
        callee.gives_artifact = true;
        let mut artifact =
            json!({"name": "out", "path": format!("/out/{}", draft.dice.text(Kind::Word, scope))});
        if draft.dice.percent(50) {
            artifact["s3"]["key"] = format!("keys/{}", draft.dice.text(Kind::Text, scope)).into();
        }
        if caller.is_certain && !callee.may_fail && draft.dice.percent(10) {
            artifact["globalName"] = draft.fresh("a").into();
        }
        push(&mut callee.template["outputs"]["artifacts"], artifact);
        if draft.dice.percent(30) {
            scope.push(Variable::new("outputs.artifacts.out.path", Kind::Text));
        }
    }
}

fn add_outputs(draft: &mut Draft, callee: &mut Callee, scope: &mut Vec<Variable>, caller: Caller) {
    let mut paths = Vec::new();
    for _ in 0..draft.dice.pick(&[0, 1, 1, 1, 2]) {
        let (name, kind) = (draft.fresh("o"), draft.dice.kind());
        let mut parameter = json!({"name": name});
        let value = draft.dice.text(kind, scope);
        let has_default = draft.dice.percent(30);
        if !has_default && draft.dice.percent(10) {
            parameter["value"] = value.into();
        } else {
            parameter["valueFrom"]["path"] = format!("/out/{name}").into();
            paths.push(Variable::new(format!("outputs.parameters.{name}.path"), Kind::Text));
            if has_default {
                parameter["valueFrom"]["default"] = draft.dice.text(kind, scope).into();
            }
            if !has_default || draft.dice.percent(70) {
                callee.template["metadata"]["annotations"][format!("{GIVES}{name}")] = value.into();
            }
        }
        if caller.is_certain && !callee.may_fail && draft.dice.percent(15) {
            parameter["globalName"] = name.as_str().into();
            draft.exported.push(Variable::new(format!("workflow.outputs.parameters.{name}"), kind));
        }
        push(&mut callee.template["outputs"]["parameters"], parameter);
        callee.outputs.push(Variable { name, kind, may_be_absent: !has_default });
    }
    if draft.dice.percent(5)
        && let Some(word) = draft.dice.variable(Kind::Word, &draft.globals)
    {
        let name = format!("named-{}", word.tag());
        let parameter = json!({"name": name, "valueFrom": {"path": "/out/named", "default": "d"}});
        push(&mut callee.template["outputs"]["parameters"], parameter);
    }
    if draft.dice.percent(50) {
        let kind = draft.dice.kind();
        callee.result = Some(kind);
        callee.template["metadata"]["annotations"][format!("{GIVES}result")] =
            draft.dice.text(kind, scope).into();
    }
    scope.extend(paths.into_iter().filter_map(|path| draft.dice.maybe(10, path)));
}

fn make_container(draft: &mut Draft, scope: &[Variable]) -> Value {
    let mut container = json!({"image": "busybox", "command": ["run"]});
    for _ in 0..draft.dice.below(3) {
        push(&mut container["args"], draft.dice.text(Kind::Text, scope).into());
    }
    if draft.dice.percent(30) {
        container["env"] = json!([{"name": "TEXT", "value": draft.dice.text(Kind::Text, scope)}]);
    }
    match draft.dice.below(20) {
        0 => container["image"] = format!("busybox:{}", draft.dice.text(Kind::Word, scope)).into(),
        1 => container["workingDir"] = format!("/{}", draft.dice.text(Kind::Word, scope)).into(),
        2 => push(&mut container["command"], draft.dice.text(Kind::Text, scope).into()),
        3 => {
            let secret = json!({"name": format!("s-{}", draft.dice.text(Kind::Word, scope)), "key": "key"});
            push(&mut container["env"], json!({"name": "SECRET", "valueFrom": {"secretKeyRef": secret}}));
        }
        _ => {}
    }
    container
}

fn add_containers(draft: &mut Draft, callee: &mut Callee, scope: &[Variable], is_step: bool) {
    let (template, mut main) = (&mut callee.template, make_container(draft, scope));
    let mut volumes = draft.volumes.clone();
    if draft.dice.percent(8) {
        let secret = json!({"secretName": format!("s-{}", draft.dice.text(Kind::Word, scope))});
        template["volumes"] = json!([{"name": "own", "secret": secret}]);
        volumes.push("own".into());
    }
    for name in volumes {
        let path = format!("/{name}/{}", draft.dice.text(Kind::Word, scope));
        push(&mut main["volumeMounts"], json!({"name": name, "mountPath": path}));
    }
    for field in ["initContainers", "sidecars"] {
        if draft.dice.percent(5) {
            let mut other = make_container(draft, scope);
            other["name"] = field.to_lowercase().into();
            template[field] = json!([other]);
        }
    }
    match draft.dice.below(20) {
        0 if is_step && !callee.takes_artifact && template.get("outputs").is_none() => {
            let mut first = make_container(draft, scope);
            (first["name"], main["name"]) = ("first".into(), "main".into());
            main["dependencies"] = json!(["first"]);
            template["containerSet"] = json!({"containers": [first, main]});
        }
        0..7 => {
            let lines = [(); 2].map(|()| draft.dice.text(Kind::Text, scope));
            main["source"] = format!("print {}\nprint {}\n", lines[0], lines[1]).into();
            template["script"] = main;
        }
        7 if !is_step => {
            let value = draft.dice.text(Kind::Word, scope);
            let manifest = format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: c-{value}\n");
            template["resource"] = json!({"action": "create", "manifest": manifest});
        }
        _ => template["container"] = main,
    }
}

fn add_placement(draft: &mut Draft, template: &mut Value, scope: &[Variable]) {
    let word = draft.dice.text(Kind::Word, scope);
    match draft.dice.below(30) {
        0 => template["nodeSelector"]["disk"] = word.into(),
        1 => template["metadata"]["labels"]["mine"] = word.into(),
        2 => template["serviceAccountName"] = format!("account-{word}").into(),
        3 => template["schedulerName"] = format!("scheduler-{word}").into(),
        4 => template["tolerations"] = json!([{"key": "taint", "value": word, "effect": "NoSchedule"}]),
        5 => template["hostAliases"] = json!([{"ip": "192.0.2.2", "hostnames": [format!("h{word}")]}]),
        6 => {
            let extra = draft.dice.variable(Kind::Number, scope).map_or("'1'".into(), |it| it.path());
            template["activeDeadlineSeconds"] = format!("{{{{= 9000 + asInt({extra}) }}}}").into();
        }
        10 => template["synchronization"]["mutexes"] = json!([{"name": format!("{}-{word}", draft.name)}]),
        7 | 8 => {
            let patch = format!("containers:\n- name: main\n  env:\n  - name: PATCHED\n    value: x{word}\n");
            template["podSpecPatch"] = patch.into();
        }
        9 => template["annotations"]["workflows.argoproj.io/display-name"] = format!("shown-{word}").into(),
        _ => {}
    }
}
