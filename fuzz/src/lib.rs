//! What the fuzz targets share.

use serde_json::{Value, json};
use tiphys_lang::MapScope;
use tiphys_model::Source;

/// A variable of each kind, so that evaluation gets past its lookups.
pub fn scope() -> MapScope {
    MapScope::from_iter([
        ("item", json!({"a": [1, 2.5, "é", null], "b": {"c": true}})),
        ("inputs.parameters.n", json!("42")),
        ("inputs.parameters.json", json!(r#"{"list": [3, 1, 2]}"#)),
        ("steps.a-b.outputs.result", Value::Null),
        ("workflow.name", json!("wf")),
        ("workflow.creationTimestamp", json!("2024-02-29T12:00:00Z")),
    ])
}

/// Compiles a Workflow as admission does, in a cluster that has none of the objects it refers to.
pub fn compile(workflow: Value) {
    let mut source = Source { workflow, defaults: None, library: Vec::new() };
    while let missing @ [_, ..] = tiphys_lang::missing(&source).as_slice() {
        source.library.extend(missing.iter().map(|object| (object.clone(), None)));
    }
    if let Err(faults) = tiphys_lang::compile(&source) {
        assert!(!faults.is_empty(), "a refusal has a cause");
        assert!(faults.iter().all(|fault| !fault.to_string().is_empty()));
    }
}
