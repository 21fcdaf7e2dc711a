//! `workflow.failures`, read a page at a time.

use serde_json::{Value, json};
use tiphys_lang::gofmt;
use tiphys_model::{Node, Path};

use super::gather::MAX_BYTES;
use crate::error::Result;
use crate::{Error, Program, names, view};

/// What the pages so far have given. It is not stored: after a load the reading starts again.
#[derive(Debug, Default)]
pub struct Failures {
    /// Where the last page ended.
    after: Option<Path>,
    /// Each node's name, and its JSON.
    entries: Vec<(String, String)>,
    bytes: usize,
}

impl Failures {
    pub fn last_path(&self) -> Option<Path> {
        self.after.clone()
    }

    pub fn add(&mut self, program: &Program, page: Vec<Node>) -> Result<()> {
        self.after = page.last().map(|node| node.path.clone());
        for node in page.into_iter().filter(view::is_visible) {
            let json = describe(program, &node);
            self.bytes += node.name.len() + json.len();
            self.entries.push((node.name, json));
        }
        if self.bytes > MAX_BYTES {
            return Err(Error::PastLimit(format!(
                "workflow.failures would be more than the limit of {} MiB",
                MAX_BYTES >> 20
            )));
        }
        Ok(())
    }

    pub fn into_text(mut self) -> String {
        self.entries.sort();
        let entries: Vec<_> = self.entries.into_iter().map(|(_, json)| json).collect();
        let list = if entries.is_empty() { "null".into() } else { format!("[{}]", entries.join(",")) };
        drop(entries);
        // Argo quotes the list once more, and manifests rely on it.
        Value::from(list).to_string()
    }
}

/// One entry, with Argo's order of fields.
fn describe(program: &Program, node: &Node) -> String {
    let template = node.site.and(node.template).map_or("", |template| &program.plan[template].name);
    let fields = [
        ("displayName", json!(names::display_name(node))),
        ("message", json!(node.message)),
        ("templateName", json!(template)),
        ("phase", json!(node.phase.as_str())),
        ("podName", json!(names::would_be_pod_name(program, node))),
        ("finishedAt", json!(node.finished_at.map(gofmt::rfc3339))),
    ];
    let fields = fields.map(|(name, value)| format!("\"{name}\":{}", gofmt::to_json(&value)));
    format!("{{{}}}", fields.join(","))
}
