//! One workflow to compare, and what a controller made of it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{generate, outcomes};
use crate::corpus::{Example, nodes};

#[derive(Clone, Debug)]
pub struct Case {
    pub workflow: Value,
    /// The templates and ConfigMaps that it may refer to.
    pub definitions: Vec<Value>,
    /// The step that is made to fail, as [`outcomes::fails`] names it.
    pub victim: Option<String>,
}

/// How a case ended under one controller, or how it stood when nothing more happened.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub workflow: Value,
    /// As they were created.
    pub pods: Vec<Value>,
}

/// The artifact repository of every case.
pub fn repository() -> Value {
    let secret = |key: &str| json!({"name": "unused", "key": key});
    json!({"s3": {
        "endpoint": "127.0.0.1:1", "bucket": "unused", "insecure": true,
        "accessKeySecret": secret("access"), "secretKeySecret": secret("secret"),
    }})
}

impl Case {
    pub fn generated(seed: u64) -> Self {
        let (workflow, definitions) = generate::objects(seed);
        Self { workflow, definitions, victim: None }
    }

    /// `None` if the example has no Workflow. It gets those of `definitions` whose names it leads to.
    pub fn of_example(example: &Example, definitions: &[&Value]) -> Option<Self> {
        let workflow = example.workflow("")?;
        let (mut text, mut used, mut others) =
            (workflow["spec"].to_string(), Vec::new(), definitions.to_vec());
        while let Some(at) = others.iter().position(|it| text.contains(&it["metadata"]["name"].to_string())) {
            let next = others.remove(at);
            others.retain(|it| {
                (&it["kind"], &it["metadata"]["name"]) != (&next["kind"], &next["metadata"]["name"])
            });
            text += &next.to_string();
            used.push(next.clone());
        }
        Some(Self { workflow, definitions: used, victim: None })
    }

    pub fn name(&self) -> &str {
        self.workflow["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn title(&self) -> String {
        let victim = self.victim.as_ref().map(|step| format!(", failing {step}"));
        format!("{}{}", self.name(), victim.unwrap_or_default())
    }

    pub fn renamed(&self, suffix: &str) -> Self {
        let mut case = self.clone();
        case.workflow["metadata"]["name"] = format!("{}{suffix}", self.name()).into();
        case
    }

    /// Cases that each fail one of the steps of `run`: the first by name, the last, and so on.
    pub fn with_failures(&self, run: &Run, count: usize) -> Vec<Self> {
        let ran = nodes(&run.workflow).filter(|node| node["type"] == "Pod" || node["type"] == "HTTP");
        let steps = ran.filter_map(|node| node["name"].as_str()?.strip_prefix(self.name()));
        let steps =
            Vec::from_iter(steps.map(|step| outcomes::without_attempts(step).0).collect::<BTreeSet<_>>());
        let count = count.min(steps.len());
        let case = |index: usize| {
            let victim = steps[index * (steps.len() - 1) / (count - 1).max(1)].clone();
            Self { victim: Some(victim), ..self.renamed(&format!("-f{}", index + 1)) }
        };
        (0..count).map(case).collect()
    }

    /// The name of its recording, which changes with anything that a controller is given.
    fn file_name(&self) -> String {
        let hash = Sha256::digest(json!([self.workflow, self.definitions, self.victim]).to_string());
        let hash: String = hash.iter().take(8).map(|byte| format!("{byte:02x}")).collect();
        format!("{}.{hash}.json", self.name())
    }

    pub fn is_recorded(&self, folder: &Path) -> bool {
        folder.join(self.file_name()).exists()
    }

    pub fn recording(&self, folder: &Path) -> Result<Run> {
        let file = folder.join(self.file_name());
        let text = fs::read(&file).with_context(|| format!("reading {}", file.display()))?;
        serde_json::from_slice(&text).with_context(|| format!("reading {}", file.display()))
    }

    /// Another process may be reading the folder, so the file appears whole.
    pub fn record(&self, folder: &Path, run: &Run) -> Result<()> {
        let file = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&file, serde_json::to_vec(run)?)?;
        file.persist(folder.join(self.file_name()))?;
        Ok(())
    }
}
