//! `tiphys submit`: manifests or a template in, workflows out.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use tiphys_api::client::Error;
use tiphys_api::submission::SubmitOptions;
use tiphys_api::types::RunBrief;

use super::connection::Session;
use super::text::plain;
use super::{CommandResult, Failure, Submit, watch};
use crate::lint;

pub async fn submit(flags: Submit) -> CommandResult {
    let pairs = |pairs: &[(String, String)]| {
        pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>()
    };
    let options = SubmitOptions {
        name: flags.name.clone(),
        entry_point: flags.entrypoint.clone(),
        parameters: Some(pairs(&flags.parameters)),
        labels: Some(pairs(&flags.labels).join(",")),
        server_dry_run: flags.dry_run,
        ..SubmitOptions::default()
    };
    let workflows = read(&flags.files, &options).map_err(Failure::Usage)?;
    let Session { client, namespace } = flags.common.open()?;
    let mut runs = Vec::new();
    let mut announce = |created: Value| {
        let run = RunBrief::of(&created);
        let verb = if flags.dry_run { "is valid" } else { "is submitted" };
        if flags.then.leaves_room(flags.common.output) {
            flags.common.show(&created, |_| format!("{} {verb}\n", plain(&run.name)))?;
        }
        runs.push(run);
        Ok::<_, Failure>(())
    };
    if let Some(from) = &flags.from {
        let (kind, name) =
            from.split_once('/').ok_or_else(|| Failure::Usage(anyhow!("--from takes KIND/NAME")))?;
        announce(client.submit(&namespace, kind, name, &json!(options)).await.map_err(refusal)?)?;
    }
    let home = |workflow: &Value| workflow["metadata"]["namespace"].as_str().unwrap_or(&namespace).to_owned();
    if workflows.len() > 1 && !flags.dry_run {
        // So that a mistake in the last does not leave the first running.
        for workflow in &workflows {
            client.create(&home(workflow), workflow, true).await.map_err(refusal)?;
        }
    }
    for workflow in &workflows {
        announce(client.create(&home(workflow), workflow, flags.dry_run).await.map_err(refusal)?)?;
    }
    let mut outcome = Ok(());
    for run in &runs {
        match watch::then(flags.then, &client, &flags.common, run).await {
            told @ Err(Failure::Told(_)) => outcome = told,
            other => other?,
        }
    }
    outcome
}

fn refusal(error: Error) -> Failure {
    match error {
        Error::Refused { status: 400, message } => Failure::Usage(anyhow!(message)),
        other => other.into(),
    }
}

fn read(files: &[PathBuf], options: &SubmitOptions) -> Result<Vec<Value>> {
    let mut workflows = Vec::new();
    for file in files {
        let name = file.display().to_string();
        let bytes = lint::read(file).with_context(|| format!("cannot read {name}"))?;
        let documents =
            tiphys_lang::yaml::parse(&name, &bytes).map_err(|problem| anyhow!("{name}: {problem}"))?;
        ensure!(!documents.is_empty(), "{name} holds no workflow");
        for mut workflow in documents.into_iter().map(|document| document.value) {
            let kind = workflow["kind"].as_str().unwrap_or("document with no kind");
            ensure!(
                kind == "Workflow",
                "{name} holds a {kind}: submit takes Workflows, and kubectl applies the rest"
            );
            options.apply(&mut workflow).map_err(|problem| anyhow!("{name}: {problem}"))?;
            workflows.push(workflow);
        }
    }
    ensure!(
        options.name.is_none() || workflows.len() < 2,
        "--name fits one workflow, and there are {}",
        workflows.len()
    );
    Ok(workflows)
}
