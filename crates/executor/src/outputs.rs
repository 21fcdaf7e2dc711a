//! Gathers what the command left: its result, its parameters and its artifacts.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tiphys_model::exec::{self, Output};
use tiphys_model::{Parameter, Values};

use crate::pod::{Exit, Pod};
use crate::{artifacts, logs};

pub const RESULT_FILE: &str = "result";

/// Takes every output that it can, as a failed step's are still of use, and returns the first error.
pub async fn collect(pod: &Pod, values: &mut Values) -> Result<()> {
    let mut room = exec::MAX_OUTPUT_BYTES;
    let mut results = Vec::new();
    if pod.task.result {
        let result = read(&pod.dir.join(RESULT_FILE), &mut room).context("outputs.result");
        results.push(result.map(|result| values.result = Some(result.into())));
    }
    for output in &pod.task.parameters {
        let value =
            parameter(output, &mut room).with_context(|| format!("outputs.parameters.{}", output.name));
        results.push(value.map(|value| values.parameters.push(Parameter::new(&output.name, value))));
    }
    // Before the artifacts, since a grace period may be running out.
    let logs = logs::archive(pod).await;
    for artifact in &pod.task.artifacts {
        let saved = artifacts::save(pod, artifact)
            .await
            .with_context(|| format!("outputs.artifacts.{}", artifact.name));
        results.push(saved.map(|saved| values.artifacts.push(saved)));
    }
    results.push(logs.map(|archived| values.artifacts.extend(archived)));
    results.into_iter().collect()
}

/// If the copies of the command's output are not whole, a half must not pass for the whole.
pub fn check_copies(pod: &Pod, copied: io::Result<()>, exit: &mut Exit) {
    if let Err(error) = copied.context("keeping the command's output") {
        _ = [RESULT_FILE, logs::FILE].map(|name| fs::remove_file(pod.dir.join(name)));
        exit.add_error(&error);
    }
}

fn parameter(output: &Output, room: &mut usize) -> Result<String> {
    let value = read(Path::new(output.path.as_deref().context("it has no path")?), room);
    match (value, &output.default) {
        // A default stands in for a file that cannot be read, and never for one that is too large.
        (Err(error), Some(default)) if error.is::<io::Error>() => Ok(default.clone()),
        (value, _) => value,
    }
}

/// A file's text less one trailing newline, as in Argo.
fn read(path: &Path, room: &mut usize) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(*room as u64 + 2).read_to_end(&mut bytes));
    read.with_context(|| path.display().to_string())?;
    bytes.pop_if(|last| *last == b'\n');
    let limit = exec::MAX_OUTPUT_BYTES >> 20;
    ensure!(
        bytes.len() <= *room,
        "a step's result and parameters may hold {limit} MiB in all; use an artifact"
    );
    *room -= bytes.len();
    Ok(String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}
