//! Workflows from a seed: few pods, with tags and expressions in every field that takes them.
//!
//! Nothing that it writes depends on timing or chance, so a workflow has one right outcome.

mod calls;
mod pods;
mod spec;
mod values;

use serde_json::{Value, json};

use self::values::{Dice, Kind, Variable};

/// About how many pods a workflow may have. Argo's time goes by the pod.
const PODS: usize = 4;

/// A Workflow, and the objects that it refers to.
pub fn objects(seed: u64) -> (Value, Vec<Value>) {
    let name = format!("seed-{seed}");
    let mut draft = Draft {
        dice: Dice::new(seed),
        name: name.clone(),
        globals: Vec::new(),
        exported: Vec::new(),
        templates: Vec::new(),
        library: Vec::new(),
        volumes: Vec::new(),
        settings: json!({}),
        names: 0,
        pods: 0,
    };
    let metadata = spec::make_metadata(&mut draft);
    let spec = spec::make_spec(&mut draft);
    let argo = |kind: &str, metadata: Value, spec: Value| json!({"apiVersion": "argoproj.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec});
    let mut definitions = Vec::new();
    if !draft.library.is_empty() {
        definitions.push(argo(
            "WorkflowTemplate",
            json!({"name": name}),
            json!({"templates": draft.library}),
        ));
    }
    if draft.settings != json!({}) {
        let metadata = json!({"name": name, "labels": {"workflows.argoproj.io/configmap-type": "Parameter"}});
        let data = draft.settings;
        definitions
            .push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}));
    }
    (argo("Workflow", metadata, spec), definitions)
}

/// What has been made of one workflow so far.
struct Draft {
    dice: Dice,
    name: String,
    /// The `workflow.*` variables that exist from the start.
    globals: Vec<Variable>,
    /// The `globalName` outputs of the steps so far.
    exported: Vec<Variable>,
    templates: Vec<Value>,
    /// The templates of the workflow's WorkflowTemplate.
    library: Vec<Value>,
    /// The names of the workflow's volumes.
    volumes: Vec<String>,
    /// The data of the workflow's ConfigMap.
    settings: Value,
    names: usize,
    pods: usize,
}

/// Where a template is called from.
#[derive(Clone, Copy)]
struct Caller {
    depth: usize,
    /// How often it may run.
    times: usize,
    /// It runs exactly once, so it may export a `globalName`.
    is_certain: bool,
    in_library: bool,
}

/// A template, and what its caller must know of it.
#[derive(Default)]
struct Callee {
    template: Value,
    /// With `may_be_absent` for those that need no argument.
    inputs: Vec<Variable>,
    /// With `may_be_absent` for those that have no default.
    outputs: Vec<Variable>,
    result: Option<Kind>,
    takes_artifact: bool,
    gives_artifact: bool,
    may_fail: bool,
    /// When it fails, it leaves no outputs.
    fails_early: bool,
}

/// Adds to a list that may not exist yet.
fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}

impl Draft {
    /// A name with a hyphen needs brackets in an expression.
    fn fresh(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}{}", if self.dice.percent(20) { "-" } else { "" }, self.names)
    }

    /// Puts a value in the workflow's ConfigMap, and returns the `valueFrom` that reads it.
    fn setting(&mut self, kind: Kind) -> Value {
        let key = self.fresh("k");
        self.settings[&key] = self.dice.literal(kind).into();
        json!({"configMapKeyRef": {"name": self.name, "key": key}})
    }

    /// Names a template, and adds it to the workflow or its library.
    fn define(&mut self, mut template: Value, in_library: bool) -> String {
        let name = self.fresh("t");
        template["name"] = name.as_str().into();
        if in_library { &mut self.library } else { &mut self.templates }.push(template);
        name
    }

    /// Begins a template with its input parameters, and adds them to `scope`.
    fn with_inputs(&mut self, scope: &mut Vec<Variable>) -> Callee {
        let mut callee = Callee { template: json!({}), ..Callee::default() };
        let outer = scope.len();
        for _ in 0..self.dice.pick(&[0, 1, 1, 2, 2, 3]) {
            let (name, kind) = (self.fresh("i"), self.dice.kind());
            let mut parameter = json!({"name": name});
            let sees = if self.dice.percent(30) { scope.len() } else { outer };
            match self.dice.below(20) {
                0..5 => parameter["default"] = self.dice.text(kind, &scope[..sees]).into(),
                5..7 => parameter["value"] = self.dice.text(kind, &scope[..sees]).into(),
                7 => parameter["valueFrom"] = self.setting(kind),
                _ => {}
            }
            let may_be_absent = parameter != json!({"name": name});
            push(&mut callee.template["inputs"]["parameters"], parameter);
            scope.push(Variable::new(format!("inputs.parameters.{name}"), kind));
            callee.inputs.push(Variable { name, kind, may_be_absent });
        }
        if let Some(Value::Array(inputs)) = callee.template.pointer_mut("/inputs/parameters") {
            if self.dice.percent(20) {
                inputs.reverse();
            }
            if self.dice.percent(8) {
                scope.push(Variable::new("inputs.parameters", Kind::Text));
            }
        }
        callee
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_always_gives_the_same_workflow_and_another_seed_another() {
        assert_eq!(objects(7), objects(7));
        assert_ne!(objects(7).0["spec"], objects(8).0["spec"]);
    }

    #[test]
    fn a_few_hundred_seeds_use_every_feature() {
        let all: String = (0..300).map(|seed| json!(objects(seed)).to_string()).collect();
        let features = "steps dag depends dependencies when withItems withParam withSequence continueOn hooks \
            onExit retryStrategy inline templateRef globalName fromExpression configMapKeyRef script sidecars \
            initContainers containerSet podSpecPatch volumes templateDefaults memoize suspend daemon";
        for field in features.split_whitespace() {
            assert!(all.contains(&format!("\"{field}\":")), "no workflow has {field}");
        }
        for text in ["3.10", "12345678901234567890", "<a> & <b>", "😀", "{{retries}}", " ?? "] {
            assert!(all.contains(text), "no workflow has {text}");
        }
    }
}
