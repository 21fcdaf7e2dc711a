//! Steps and DAGs: calls with their conditions, loops and hooks, and the outputs that flow between them.

use serde_json::{Value, json};

use super::pods::{pod_template, waiting_template};
use super::values::{Kind, Variable};
use super::{Callee, Caller, Draft, PODS, push};

/// What a call may read.
#[derive(Clone, Default)]
struct Scope {
    variables: Vec<Variable>,
    artifacts: Vec<Variable>,
}

/// A step or a task.
struct Call {
    name: String,
    fields: Value,
    /// What those after it may read.
    gives: Scope,
    may_fail: bool,
    is_loop: bool,
}

fn is_produced(variable: &Variable) -> bool {
    variable.name.starts_with("steps.") || variable.name.starts_with("tasks.")
}

impl Scope {
    fn extend(&mut self, other: &Self) {
        self.variables.extend_from_slice(&other.variables);
        self.artifacts.extend_from_slice(&other.artifacts);
    }
}

/// A Steps or a DAG template.
pub(super) fn group_template(draft: &mut Draft, caller: Caller) -> Callee {
    let mut scope = Scope { variables: draft.globals.clone(), ..Scope::default() };
    let mut callee = draft.with_inputs(&mut scope.variables);
    let count = if caller.depth == 0 { draft.dice.pick(&[2, 3, 3, 4]) } else { draft.dice.pick(&[1, 1, 2]) };
    if draft.dice.percent(55) {
        add_steps(draft, &mut callee, &mut scope, caller, count);
    } else {
        add_dag(draft, &mut callee, &mut scope, caller, count);
    }
    add_group_outputs(draft, &mut callee, &scope, caller);
    if draft.dice.percent(5) {
        callee.template["parallelism"] = 1.into();
    }
    if caller.depth > 0 && callee.may_fail && draft.dice.percent(15) {
        callee.template["retryStrategy"] = json!({"limit": 1});
    }
    callee
}

/// The entrypoint has a consumer for its first step, however many pods that takes.
fn has_room(draft: &Draft, caller: Caller, calls: usize) -> bool {
    draft.pods < PODS || calls < if caller.depth == 0 { 2 } else { 1 }
}

fn add_steps(draft: &mut Draft, callee: &mut Callee, scope: &mut Scope, mut caller: Caller, count: usize) {
    let inputs = scope.variables.clone();
    let (mut groups, mut beside) = (Vec::<Vec<Value>>::new(), Scope::default());
    for index in 0..count {
        if !has_room(draft, caller, index) {
            break;
        }
        if index == 0 || draft.dice.percent(85) {
            scope.extend(&std::mem::take(&mut beside));
            groups.push(Vec::new());
        }
        let call = make_call(draft, "steps", scope, caller, false);
        callee.may_fail |= call.may_fail;
        caller.is_certain &= !call.may_fail;
        beside.extend(&call.gives);
        groups.last_mut().expect("the first step opens a group").push(call.fields);
    }
    scope.extend(&beside);
    // Nothing follows the last step, and the outputs read only the earlier ones if its name has a tag.
    if draft.dice.percent(6)
        && let Some(word) = draft.dice.variable(Kind::Word, &inputs)
        && let Some(step) = groups.last_mut().and_then(|group| group.last_mut())
        && step.get("hooks").is_none()
        && let Value::String(name) = &mut step["name"]
    {
        let own = format!("steps.{name}.");
        scope.variables.retain(|it| !it.name.starts_with(&own));
        scope.artifacts.retain(|it| !it.name.starts_with(&own));
        *name += &format!("-{}", word.tag());
    }
    callee.template["steps"] = groups.into();
}

fn add_dag(draft: &mut Draft, callee: &mut Callee, scope: &mut Scope, mut caller: Caller, count: usize) {
    let uses_depends = draft.dice.percent(65);
    // Each task, and all that its descendants may read.
    let mut tasks = Vec::<(Call, Scope)>::new();
    for index in 0..count {
        if !has_room(draft, caller, index) {
            break;
        }
        let is_parent = |at: &usize| draft.dice.percent(if at + 1 == index { 85 } else { 25 });
        let parents: Vec<_> = (0..index).filter(is_parent).map(|at| &tasks[at]).collect();
        let mut inherited = Scope::default();
        parents.iter().for_each(|(_, scope)| inherited.extend(scope));
        let names: Vec<_> = parents.iter().map(|(parent, _)| parent.name.clone()).collect();
        let terms: Vec<_> = parents.iter().map(|(parent, _)| dependency(draft, parent)).collect();
        let may_be_omitted = uses_depends && terms != names;

        let mut seen = scope.clone();
        seen.extend(&inherited);
        caller.is_certain &= !may_be_omitted;
        let mut call = make_call(draft, "tasks", &seen, caller, may_be_omitted);
        if uses_depends && !terms.is_empty() {
            call.fields["depends"] = terms.join(draft.dice.pick(&[" && ", " && ", " || "])).into();
        } else if !names.is_empty() {
            call.fields["dependencies"] = names.into();
        }
        // Argo refuses the two together.
        if uses_depends && let Some(fields) = call.fields.as_object_mut() {
            call.may_fail |= fields.remove("continueOn").is_some();
        }
        callee.may_fail |= call.may_fail;
        caller.is_certain &= !call.may_fail;
        inherited.extend(&call.gives);
        tasks.push((call, inherited));
    }
    for (call, _) in tasks {
        scope.extend(&call.gives);
        push(&mut callee.template["dag"]["tasks"], call.fields);
    }
}

fn dependency(draft: &mut Draft, parent: &Call) -> String {
    let name = &parent.name;
    match draft.dice.below(10) {
        0..7 if parent.may_fail => format!("({name}.Succeeded || {name}.Failed)"),
        0 if parent.is_loop => format!("{name}.{}", draft.dice.pick(&["AnySucceeded", "AllFailed"])),
        1 => format!("{name}.{}", draft.dice.pick(&["Succeeded", "Failed", "Skipped"])),
        2 | 3 => format!("({name} || {name}.Omitted)"),
        _ => name.clone(),
    }
}

/// `prefix` is `steps` or `tasks`.
fn make_call(draft: &mut Draft, prefix: &str, outer: &Scope, caller: Caller, may_be_omitted: bool) -> Call {
    let name = draft.fresh("s");
    let (mut fields, mut scope) = (json!({"name": name}), outer.clone());
    let is_loop = draft.dice.percent(if caller.times == 1 { 28 } else { 15 });
    if is_loop {
        add_loop(draft, &mut fields, &mut scope.variables);
    }
    let has_condition = draft.dice.percent(18);
    if has_condition {
        fields["when"] = draft.dice.condition(&scope.variables).into();
    }
    let inner = Caller {
        depth: caller.depth + 1,
        times: caller.times * if is_loop { 2 } else { 1 },
        is_certain: caller.is_certain && !is_loop && !has_condition,
        in_library: caller.in_library || draft.dice.percent(8),
    };
    let (exported, globals) = (draft.exported.len(), draft.globals.clone());
    let callee = match draft.dice.below(100) {
        0..18 if caller.depth < 2 => group_template(draft, inner),
        18..20 if inner.is_certain => waiting_template(draft, true),
        20..22 => waiting_template(draft, false),
        _ => pod_template(draft, inner, &globals, true),
    };
    add_arguments(draft, &mut fields, &callee, &scope);
    if callee.may_fail && draft.dice.percent(75) {
        fields["continueOn"] = json!({"failed": true});
    }

    let own = format!("{prefix}.{name}");
    let mut gives = match is_loop {
        true => gathered(draft, &own, &callee, &fields),
        false => given(draft, &own, &callee, has_condition || may_be_omitted),
    };
    if draft.dice.percent(10) {
        let mut seen = scope.variables.clone();
        if !is_loop {
            seen.extend_from_slice(&gives.variables);
        }
        add_hook(draft, &mut fields, &own, &seen, Caller { in_library: caller.in_library, ..inner });
    }
    gives.variables.extend_from_slice(&draft.exported[exported..]);

    let may_fail = callee.may_fail && fields.get("continueOn").is_none();
    if inner.in_library && !caller.in_library {
        fields["templateRef"] = json!({"name": draft.name, "template": draft.define(callee.template, true)});
    } else if callee.template.get("container").is_some() && draft.dice.percent(8) {
        fields["inline"] = callee.template;
    } else {
        fields["template"] = draft.define(callee.template, caller.in_library).into();
    }
    Call { name, fields, gives, may_fail, is_loop }
}

fn add_loop(draft: &mut Draft, fields: &mut Value, scope: &mut Vec<Variable>) {
    let item = match draft.dice.below(10) {
        0..3 => {
            let kind = draft.dice.pick(&[Kind::Word, Kind::Text, Kind::Text, Kind::Map]);
            let count = 1 + draft.dice.below(2);
            fields["withItems"] = (0..count).map(|_| draft.dice.item(kind, scope)).collect();
            kind
        }
        3..8 => {
            let (list, item) = draft.dice.pick(&[(Kind::List, Kind::Text), (Kind::Rows, Kind::Map)]);
            fields["withParam"] = draft.dice.text(list, scope).into();
            item
        }
        _ => {
            let number = draft.dice.text(Kind::Number, scope);
            fields["withSequence"] = draft.dice.pick(&[
                json!({"count": number}),
                json!({"start": number, "end": "1"}),
                json!({"start": "9", "count": number, "format": "n%02x"}),
            ]);
            Kind::Word
        }
    };
    if item == Kind::Map {
        let keys = [("w", Kind::Word), ("n", Kind::Number), ("m", Kind::Text), ("a", Kind::Text)];
        scope.extend(keys.map(|(key, kind)| Variable::new(format!("item.{key}"), kind)));
    }
    scope.extend([(); 2].map(|()| Variable::new("item", item)));
}

fn add_arguments(draft: &mut Draft, fields: &mut Value, callee: &Callee, scope: &Scope) {
    for input in &callee.inputs {
        let absent = draft.dice.absent(input.kind, &scope.variables);
        let value = match absent {
            Some(absent) if draft.dice.percent(if input.may_be_absent { 70 } else { 8 }) => absent.tag(),
            _ if input.may_be_absent && draft.dice.percent(50) => continue,
            _ if input.kind == Kind::Text && draft.dice.percent(8) => {
                // The callee's variables are replaced in its arguments too.
                let retries = callee.template.get("retryStrategy").is_some();
                let own = ["try {{retries}}", "{{= asInt(retries) + 1 }}"];
                if retries { draft.dice.pick(&own) } else { "in {{node.name}}" }.into()
            }
            _ => draft.dice.text(input.kind, &scope.variables),
        };
        push(&mut fields["arguments"]["parameters"], json!({"name": input.name, "value": value}));
    }
    if callee.takes_artifact {
        let artifact = artifact_reference(draft, "in", scope).unwrap_or_else(|| {
            let text = draft.dice.text(Kind::Text, &scope.variables);
            draft.dice.pick(&[
                json!({"name": "in", "raw": {"data": format!("data {text}")}}),
                json!({"name": "in", "s3": {"key": format!("given/{text}")}}),
            ])
        });
        fields["arguments"]["artifacts"] = json!([artifact]);
    }
}

/// One that refers to an artifact in scope, if there is any.
fn artifact_reference(draft: &mut Draft, name: &str, scope: &Scope) -> Option<Value> {
    let mut any = || (!scope.artifacts.is_empty()).then(|| draft.dice.pick(&scope.artifacts));
    let (first, second) = (any()?, any()?);
    let mut artifact = json!({"name": name});
    let choice = |test: String| format!("{test} ? {} : {}", first.path(), second.path());
    // Argo refuses an argument with `fromExpression`.
    match draft.dice.below(10) {
        0 | 1 if name == "out" => {
            let readable = readable_in_outputs(draft, &scope.variables);
            artifact["fromExpression"] = choice(draft.dice.test(&readable)).into();
        }
        2 | 3 if name == "out" => {
            let is_input = |it: &&Variable| !is_produced(it) && !it.name.starts_with("workflow.outputs");
            let inputs: Vec<_> = scope.variables.iter().filter(is_input).cloned().collect();
            let word = draft.dice.text(Kind::Word, &inputs);
            artifact["fromExpression"] = choice(format!("'{word}' == 'a'")).into();
        }
        4 if draft.dice.percent(30) => artifact["from"] = first.name.as_str().into(),
        _ => artifact["from"] = first.tag().into(),
    }
    if draft.dice.percent(15) {
        let word = draft.dice.variable(Kind::Word, &draft.globals);
        artifact["subPath"] = word.map_or("part".into(), |it| it.tag()).into();
    }
    if (first.may_be_absent || second.may_be_absent) && draft.dice.percent(80) {
        artifact["optional"] = true.into();
    }
    Some(artifact)
}

/// What a call that is no loop gives.
fn given(draft: &mut Draft, own: &str, callee: &Callee, may_be_skipped: bool) -> Scope {
    let mut gives = Scope::default();
    let mut add = |field: &str, kind, may_be_absent| {
        gives.variables.push(Variable { name: format!("{own}.{field}"), kind, may_be_absent });
    };
    if draft.dice.percent(25) {
        add(draft.dice.pick(&["status", "status", "id"]), Kind::Text, false);
    }
    if callee.template.get("daemon").is_some() {
        add("ip", Kind::Text, false);
    }
    if let Some(kind) = callee.result
        && callee.template.get("containerSet").is_none()
    {
        if !may_be_skipped && draft.dice.percent(25) {
            add("exitCode", Kind::Word, false);
        }
        // Argo has no variable for the result of a skipped step, and mostly waits for one.
        if !may_be_skipped || draft.dice.percent(15) {
            add("outputs.result", kind, may_be_skipped);
        }
    }
    for output in &callee.outputs {
        // Argo waits for ever for an output that a failed step left unwritten.
        let may_be_unwritten = callee.fails_early || (callee.may_fail && callee.result.is_none());
        if !may_be_unwritten || draft.dice.percent(25) {
            let may_be_absent = may_be_unwritten || (may_be_skipped && output.may_be_absent);
            add(&format!("outputs.parameters.{}", output.name), output.kind, may_be_absent);
        }
    }
    if callee.gives_artifact {
        let (name, may_be_absent) =
            (format!("{own}.outputs.artifacts.out"), may_be_skipped || callee.fails_early);
        gives.artifacts.push(Variable { name, kind: Kind::Text, may_be_absent });
    }
    gives
}

/// What a loop gives.
fn gathered(draft: &mut Draft, own: &str, callee: &Callee, fields: &Value) -> Scope {
    let mut gives = Scope::default();
    let may_be_empty = fields.get("when").is_some() || callee.may_fail;
    let mut add = |field: &str, kind| {
        let may_be_absent = may_be_empty && draft.dice.percent(70);
        gives.variables.push(Variable { name: format!("{own}.{field}"), kind, may_be_absent });
    };
    add("status", Kind::Text);
    // Argo's validation does not take a sequence for a loop.
    if fields.get("withSequence").is_none() && !callee.outputs.is_empty() {
        add("outputs.parameters", Kind::List);
    }
    let is_json = matches!(callee.result, Some(Kind::Number | Kind::Map | Kind::List | Kind::Rows));
    if is_json && callee.template.get("containerSet").is_none() {
        add("outputs.result", if callee.result == Some(Kind::Map) { Kind::Rows } else { Kind::List });
    }
    for output in &callee.outputs {
        let kind = if output.kind == Kind::Map { Kind::Rows } else { Kind::List };
        add(&format!("outputs.parameters.{}", output.name), kind);
    }
    gives
}

fn add_hook(draft: &mut Draft, fields: &mut Value, own: &str, scope: &[Variable], caller: Caller) {
    let status = Variable::new(format!("{own}.status"), Kind::Text).path();
    let mut hook = make_hook(draft, Caller { is_certain: false, ..caller }, scope);
    match draft.dice.below(10) {
        0 | 1 if hook.get("arguments").is_none() => fields["onExit"] = hook["template"].take(),
        2 | 3 => {
            hook["expression"] =
                format!("{status} == '{}'", draft.dice.pick(&["Succeeded", "Failed"])).into();
            fields["hooks"][draft.dice.pick(&["exit", "ended"])] = hook;
        }
        _ => fields["hooks"]["exit"] = hook,
    }
}

/// The template and the arguments of a hook.
pub(super) fn make_hook(draft: &mut Draft, caller: Caller, scope: &[Variable]) -> Value {
    let globals = draft.globals.clone();
    let callee = pod_template(draft, caller, &globals, false);
    let mut hook = json!({});
    add_arguments(draft, &mut hook, &callee, &Scope { variables: scope.to_vec(), ..Scope::default() });
    hook["template"] = draft.define(callee.template, caller.in_library).into();
    hook
}

/// Argo's expressions for outputs cannot read the workflow's variables, so few try.
fn readable_in_outputs(draft: &mut Draft, scope: &[Variable]) -> Vec<Variable> {
    let tries = draft.dice.percent(3);
    scope.iter().filter(|it| tries || !it.name.starts_with("workflow.")).cloned().collect()
}

fn add_group_outputs(draft: &mut Draft, callee: &mut Callee, scope: &Scope, caller: Caller) {
    for _ in 0..draft.dice.pick(&[0, 1, 1, 2]) {
        let (name, kind) = (draft.fresh("o"), draft.dice.kind());
        let mut from = json!({});
        // Argo refuses a task's status here.
        let is_fit = |it: &&Variable| {
            is_produced(it) && !(it.name.starts_with("tasks.") && it.name.ends_with(".status"))
        };
        let produced: Vec<_> = scope.variables.iter().filter(is_fit).cloned().collect();
        let readable = readable_in_outputs(draft, &scope.variables);
        let absent = draft.dice.absent(kind, &produced).and_then(|it| draft.dice.maybe(60, it));
        if (absent.is_some() && draft.dice.percent(90)) || draft.dice.percent(15) {
            from["default"] = draft.dice.literal(kind).into();
        }
        if let Some(variable) =
            absent.or_else(|| draft.dice.variable(kind, &produced).and_then(|it| draft.dice.maybe(65, it)))
        {
            from["parameter"] = if draft.dice.percent(90) { variable.tag() } else { variable.name }.into();
        } else if let Some(source) = draft.dice.expression(kind, &readable) {
            from["expression"] = source.into();
        } else {
            continue;
        }
        let may_be_absent = from.get("default").is_none();
        // Argo prints an expression's list or map as Go does, and not as JSON.
        let kind = if from.get("expression").is_some() && kind != Kind::Word { Kind::Text } else { kind };
        let mut parameter = json!({"name": name, "valueFrom": from});
        if caller.is_certain && draft.dice.percent(10) {
            parameter["globalName"] = name.as_str().into();
        }
        push(&mut callee.template["outputs"]["parameters"], parameter);
        callee.outputs.push(Variable { name, kind, may_be_absent });
    }
    if draft.dice.percent(50)
        && let Some(artifact) = artifact_reference(draft, "out", scope)
    {
        callee.gives_artifact = true;
        callee.template["outputs"]["artifacts"] = json!([artifact]);
    }
}
