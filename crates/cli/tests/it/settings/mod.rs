//! Argo's `workflow-controller-configmap`, on a real API server and with a scripted kubelet.

mod argo_database;
mod edits;
mod keys;
mod restrictions;

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::stack::{Builder, Stack};

const NAME: &str = "workflow-controller-configmap";

fn builder() -> Builder {
    crate::rig::builder().coordinator_flags(["--configmap", NAME])
}

fn config_map_path(stack: &Stack, name: &str) -> String {
    format!("/api/v1/namespaces/{}/configmaps/{name}", stack.namespace())
}

/// Creates the ConfigMap, or merges `data` into it.
fn write(stack: &Stack, name: &str, data: Value) -> Result<()> {
    let collection = format!("/api/v1/namespaces/{}/configmaps", stack.namespace());
    stack.api().create_if_absent(&collection, &json!({"metadata": {"name": name}, "data": data}))?;
    stack.api().patch(&config_map_path(stack, name), &json!({"data": data})).map(drop)
}

/// Returns once the first coordinator goes by the edit, as the colour that it is given with shows.
fn configure(stack: &Stack, mut data: Value) -> Result<()> {
    static EDITS: AtomicU32 = AtomicU32::new(0);
    let colour = format!("colour-{}", EDITS.fetch_add(1, Ordering::Relaxed));
    data["navColor"] = colour.as_str().into();
    write(stack, NAME, data)?;
    stack.wait_for("the edit is in force", || {
        Ok((stack.rest()?.get("/api/v1/info")?["navColor"] == colour).then_some(()))
    })
}

/// Waits until every coordinator has logged this.
pub fn wait_for_log(stack: &Stack, text: &str) -> Result<()> {
    stack.wait_until(&format!("the logs say {text:?}"), || {
        stack
            .coordinators()
            .iter()
            .all(|it| std::fs::read_to_string(it.log()).is_ok_and(|log| log.contains(text)))
    })
}
