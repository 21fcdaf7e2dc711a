//! `tiphys run -o json`: the finished Workflow with every node, of which only a batch is in memory whole.

use std::io::Write;

use anyhow::Result;
use serde_json::Value;
use tiphys_cluster::Kind;
use tiphys_engine::Program;
use tiphys_engine::view::{self, Layout};
use tiphys_model::{Node, Picture, RunId, labels};
use tiphys_store::{Among, NodeScan, Store};

const BATCH: usize = 1000;
/// That of the members of `status.nodes`.
const INDENT: &str = "\n      ";

pub async fn write(
    out: &mut impl Write,
    store: &Store,
    program: Option<&Program>,
    picture: Picture,
    object: Value,
) -> Result<()> {
    let mut picture = Picture { rows: Vec::new(), ..picture };
    if let Some((root, head)) = picture.run.root.zip(picture.root.as_mut()) {
        std::sync::Arc::make_mut(&mut head.top.data).outputs =
            store.records().workflow_outputs(root).await?.unwrap_or_default();
    }
    let mut workflow = finished(object, view::full_status(program, &picture));
    // A node names those that follow it, so the shape of the whole tree is read first.
    let mut skeleton = Vec::with_capacity(picture.summary.nodes as usize);
    each_row(store, picture.run.id, |row| {
        skeleton.push(Layout::skeleton(row));
        Ok(())
    })
    .await?;
    let layout = program.map(|program| Layout::new(program, &skeleton, &picture.summary));
    let Some(layout) = layout.filter(|layout| !layout.is_empty()) else {
        return Ok(writeln!(out, "{workflow:#}")?);
    };

    let mark = format!("{:032x}", rand::random::<u128>());
    workflow["status"]["nodes"] = mark.as_str().into();
    let text = format!("{workflow:#}");
    let (before, after) = text.split_once(&format!("\"{mark}\"")).unwrap_or_default();
    out.write_all(before.as_bytes())?;
    let mut separator = '{';
    let mut write_node = |node: Value| {
        let text = serde_json::to_string_pretty(&node)?.replace('\n', INDENT);
        Ok(write!(out, "{}{INDENT}{}: {text}", std::mem::replace(&mut separator, ','), node["id"])?)
    };
    each_row(store, picture.run.id, |row| layout.node(&row).map_or(Ok(()), &mut write_node)).await?;
    layout.without_rows().try_for_each(write_node)?;
    Ok(writeln!(out, "\n    }}{after}")?)
}

async fn each_row(store: &Store, run: RunId, mut visit: impl FnMut(Node) -> Result<()>) -> Result<()> {
    let mut scan = NodeScan::all(run, Among::All);
    loop {
        let batch = store.nodes().scan(&scan, BATCH).await?;
        batch.nodes.into_iter().try_for_each(&mut visit)?;
        scan.after = batch.next;
        if scan.after.is_none() {
            return Ok(());
        }
    }
}

/// The object as it will be once the coordinator has published the end, but with every node.
fn finished(mut object: Value, status: Value) -> Value {
    object["apiVersion"] = Kind::Workflow.api_version().into();
    object["kind"] = Kind::Workflow.as_str().into();
    let metadata = &mut object["metadata"];
    if !metadata["labels"].is_object() {
        metadata["labels"] = Value::Null;
    }
    metadata["labels"][labels::PHASE] = status["phase"].clone();
    metadata["labels"][labels::COMPLETED] = "true".into();
    if let Some(fields) = metadata.as_object_mut() {
        fields.remove("finalizers");
    }
    object["status"] = status;
    object
}
