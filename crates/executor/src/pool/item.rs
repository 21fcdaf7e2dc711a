//! One item, from its inputs to its result.

use std::cell::Cell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::value::RawValue;
use tiphys_model::Time;
use tiphys_model::exec::{self, Item, Link, PoolTask, Report, Task};
use tiphys_model::pool::{Cut, ItemResult};
use tokio::sync::watch;

use super::output::Output;
use super::parting::PartingFile;
use super::paths::{self, Lease, Paths};
use super::processes::Processes;
use crate::command::{self, Copies, Finished};
use crate::link::Api;
use crate::outage::Outages;
use crate::pod::{self, Exit, Pod};
use crate::{artifacts, fit, logs, outputs};

/// What the items of a pod have in common.
pub struct Shared<'a> {
    pod: &'a Pod,
    given: Vec<OsString>,
    /// Only if items run one at a time can a termination message be told to be an item's.
    messages: Option<&'a PartingFile>,
    paths: Paths<'a>,
    pub processes: Processes,
}

/// The folders of one of the places in which items run.
pub struct Lane {
    dir: PathBuf,
    temporary: PathBuf,
}

/// Asks an item to end early. The first cause stands.
#[derive(Default)]
pub struct Stop {
    cause: Cell<Option<Cut>>,
    asked: watch::Sender<bool>,
}

pub struct Ended {
    pub result: ItemResult,
    /// It has left something that the next item would find.
    pub trace: Option<anyhow::Error>,
}

impl<'a> Shared<'a> {
    pub fn new(
        pod: &'a Pod,
        task: &'a PoolTask,
        given: Vec<OsString>,
        parting: &'a PartingFile,
    ) -> Result<Self> {
        let processes = Processes::new(Duration::from_secs(task.grace_seconds))?;
        let messages = (task.concurrency == 1).then_some(parting);
        Ok(Self { pod, given, messages, paths: Paths::new(&task.lasting), processes })
    }

    /// The pod as an item sees it.
    fn pod_for(&self, lane: &Lane, task: Task, token: Option<String>, stop: &Stop) -> Pod {
        let Pod { is_local, api, credentials, outages, .. } = self.pod;
        let transfers = !task.inputs.is_empty() || !task.artifacts.is_empty() || task.logs.is_some();
        let outages = match transfers {
            true => Arc::new(Outages::new(task.has_deadline, stop.asked.subscribe(), api.clone())),
            false => outages.clone(),
        };
        let api = token
            .zip(api.as_ref())
            .map(|(token, api)| Api { link: Link { token, ..api.link.clone() }, ..api.clone() });
        Pod {
            dir: lane.dir.clone(),
            is_local: *is_local,
            task,
            api,
            credentials: credentials.clone(),
            outages,
        }
    }
}

impl Lane {
    pub fn all(pod: &Pod, count: u32) -> Result<Vec<Self>> {
        let lane = |index| {
            // A script is at Argo's path only in the pod's own folder.
            let dir = if count == 1 { pod.dir.clone() } else { pod.dir.join(format!("lane-{index}")) };
            let temporary = dir.join("tmp");
            for folder in [&temporary, &dir.join(exec::STAGING)] {
                fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))?;
            }
            Ok(Self { dir, temporary })
        };
        (0..count.max(1)).map(lane).collect()
    }
}

impl Stop {
    pub fn ask(&self, cause: Cut) {
        self.cause.set(self.cause.get().or(Some(cause)));
        self.asked.send_replace(true);
    }
}

pub async fn run<'a>(shared: &'a Shared<'a>, lane: &Lane, json: &RawValue, stop: &Stop) -> Ended {
    let began = Time::now();
    let mut ended = match serde_json::from_str::<Item>(json.get()).context("reading the item") {
        Ok(item) => {
            let deadline = item.deadline_seconds.map(Duration::from_secs);
            let expire = async {
                tokio::time::sleep(deadline.unwrap_or_default()).await;
                stop.ask(Cut::Deadline);
                std::future::pending().await
            };
            tokio::select! {
                ended = attempt(shared, lane, item, stop) => ended,
                never = expire, if deadline.is_some() => never,
            }
        }
        Err(error) => Ended { result: unstarted(&error), trace: None },
    };
    ended.result.span = Some((began, Time::now()));
    ended
}

async fn attempt<'a>(shared: &'a Shared<'a>, lane: &Lane, item: Item, stop: &Stop) -> Ended {
    let Item { node_id, mut task, directory, token, .. } = item;
    let directory =
        directory.map(PathBuf::from).filter(|wanted| !env::current_dir().is_ok_and(|it| it == *wanted));
    directory.iter().for_each(|directory| anchor_paths(&mut task, directory));
    let pod = shared.pod_for(lane, task, token, stop);

    let (mut lease, mut asked) = (None, stop.asked.subscribe());
    let prepare = async {
        lease = Some(shared.paths.lease(&pod.task).await?);
        prepare(&pod, &node_id, directory.as_deref()).await
    };
    let prepared = tokio::select! {
        biased;
        _ = asked.wait_for(|asked| *asked) => None,
        prepared = prepare => Some(prepared),
    };
    let result = match prepared {
        None => ItemResult { cut: stop.cause.get(), ..ItemResult::default() },
        Some(Err(error)) => unstarted(&error),
        Some(Ok(output)) => {
            let performed = perform(shared, lane, &pod, directory.as_deref(), &output, stop).await;
            performed.unwrap_or_else(|error| unstarted(&error))
        }
    };
    let restored = lease.map_or(Ok(()), Lease::restore).and_then(|()| paths::empty(&lane.temporary));
    Ended { result, trace: restored.err() }
}

/// The executor has one working directory for all items.
fn anchor_paths(task: &mut Task, directory: &Path) {
    let anchored = |path: &str| directory.join(path).display().to_string();
    task.parameters
        .iter_mut()
        .filter_map(|output| output.path.as_mut())
        .for_each(|path| *path = anchored(path));
    for artifact in task.inputs.iter_mut().map(|input| &mut input.artifact).chain(&mut task.artifacts) {
        if let Some(path) = artifact.text("path").map(anchored) {
            artifact.fields.insert("path".into(), path.into());
        }
    }
}

async fn prepare(pod: &Pod, node_id: &str, directory: Option<&Path>) -> Result<Output> {
    for input in &pod.task.inputs {
        artifacts::fetch_input(pod, input).await?;
    }
    if let Some(directory) = directory {
        fs::create_dir_all(directory).with_context(|| format!("making {}", directory.display()))?;
    }
    pod.write_script()?;
    let result = pod.create(outputs::RESULT_FILE, pod.task.result)?;
    Ok(Output::new(node_id, Copies { result, logs: pod.create(logs::FILE, pod.task.logs.is_some())? }))
}

async fn perform(
    shared: &Shared<'_>,
    lane: &Lane,
    pod: &Pod,
    directory: Option<&Path>,
    output: &Output,
    stop: &Stop,
) -> Result<ItemResult> {
    let process = pod.task.processes.get(exec::MAIN_CONTAINER).context("the item has no command")?;
    let mut command = fit::command(pod, exec::MAIN_CONTAINER, &shared.given, process)?;
    if env::var_os("TMPDIR").is_none() && process.env.iter().all(|(name, _)| name != "TMPDIR") {
        command.env("TMPDIR", &lane.temporary);
    }
    if let Some(directory) = directory {
        command.current_dir(directory);
    }
    let program = command.get_program().to_owned();
    let running = shared.processes.run(command, output, stop.asked.subscribe());
    let mut exit = match logs::keeping_on_sigterm(pod, stop.asked.subscribe(), running).await? {
        Ok(Finished { code, copied }) => {
            let message = shared.messages.and_then(PartingFile::foreign_message);
            let mut exit = Exit { code, report: Some(Report { message, ..Report::default() }) };
            outputs::check_copies(pod, copied, &mut exit);
            exit
        }
        Err(error) => {
            let (code, message) = command::not_started(&program, &error);
            output.say(&message);
            Exit { code, report: Some(Report { message: Some(message), ..Report::default() }) }
        }
    };
    let cut = stop.cause.get();
    // A command that failed is not expected to have left its outputs.
    match outputs::collect(pod, &mut exit.report.get_or_insert_default().outputs).await {
        Err(error) if exit.code == 0 => exit.add_error(&error),
        Err(error) => output.say(&pod::describe(&error)),
        Ok(()) => {}
    }
    let Exit { code, report } = pod.deliver(exit, exec::MAX_ITEM_REPORT_BYTES).await;
    let log = if code == 0 && cut.is_none() { String::new() } else { output.tail() };
    Ok(ItemResult { code: Some(code), report: report.unwrap_or_default(), cut, span: None, log })
}

fn unstarted(error: &anyhow::Error) -> ItemResult {
    let mut report = Exit::error(error).report.unwrap_or_default();
    pod::clip_notes(&mut report, pod::MAX_NOTE_BYTES);
    ItemResult { report, ..ItemResult::default() }
}
