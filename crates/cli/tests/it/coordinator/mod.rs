//! The coordinator on a real API server and PostgreSQL, with a scripted kubelet.

mod admission;
mod edits;
mod leadership;
mod locks;
mod status;

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::stack::Stack;

/// A workflow of these groups of steps, which may call the templates `pod` and `gate`.
fn workflow(name: &str, steps: Value) -> Value {
    let supplied = json!({"name": "answer", "valueFrom": {"supplied": {}, "default": "none"}});
    json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Workflow",
        "metadata": {"name": name},
        "spec": {
            "entrypoint": "main",
            "arguments": {"parameters": [{"name": "word", "value": "old"}]},
            "templates": [
                {"name": "main", "steps": steps},
                {"name": "pod", "container": {"image": "busybox", "command": ["echo", "{{workflow.parameters.word}}"]}},
                {"name": "gate", "suspend": {}, "outputs": {"parameters": [supplied]}},
            ],
        },
    })
}

/// A workflow of `pods` pods side by side.
fn fan_out(name: &str, pods: usize) -> Value {
    workflow(
        name,
        json!([[{"name": "item", "template": "pod", "withSequence": {"count": pods.to_string()}}]]),
    )
}

fn wait_for_message(stack: &Stack, name: &str, text: &str) -> Result<()> {
    stack.wait_for_workflow(name, &format!("says {text:?}"), |it| it.status.message.contains(text)).map(drop)
}
