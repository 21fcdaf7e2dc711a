//! The rows in which objects and clients are the load. `share` is 1 at full size, and 10 at a tenth.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::trial::{Trial, spread};
use super::workloads;
use crate::bench::cpu_seconds;
use crate::rest::Stalled;
use crate::stack::Stack;

const WATCH_MEBIBYTES: u64 = 256;
/// As many as a Workflow's status holds.
const LARGE_NODES: usize = 300;
const CREATES_AT_ONCE: usize = 4;
const PAGE: usize = 50;
const SAMPLES: usize = 101;

fn create_each(stack: &Stack, indices: Range<usize>, object: impl Fn(usize) -> Value + Sync) -> Result<()> {
    let create = |first: usize| {
        let mut ours = indices.clone().skip(first).step_by(CREATES_AT_ONCE);
        ours.try_for_each(|index| stack.create(object(index)).map(drop))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..CREATES_AT_ONCE).map(|first| scope.spawn(move || create(first))).collect();
        threads
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Creates the finished Workflows `old-INDEX`.
pub fn create_finished(stack: &Stack, indices: Range<usize>, nodes: usize) -> Result<()> {
    create_each(stack, indices, |index| workloads::finished(&format!("old-{index}"), nodes))
}

/// Creates the crons `PREFIX-INDEX`, which fire once, all within two seconds of `due` if it is still to come.
pub fn create_crons(stack: &Stack, prefix: &str, count: usize, due: Instant) -> Result<()> {
    create_each(stack, 0..count, |index| {
        let seconds = due.saturating_duration_since(Instant::now()).as_secs() + 2;
        workloads::cron(&format!("{prefix}-{index}"), seconds)
    })
}

/// The requests of one verb that the coordinator has made about Workflows.
pub fn requests(stack: &Stack, verb: &str) -> Result<usize> {
    let labels = [("verb", verb), ("resource", "workflows")];
    let count = stack.coordinator(0).metrics()?.sum("tiphys_kubernetes_requests_total", &labels);
    Ok(count.context("the coordinator does not count its requests")? as usize)
}

/// Has a watch read on until it has told of this many of the Workflows `old-INDEX`.
pub fn catch_up(watch: Stalled, workflows: usize) -> Result<()> {
    let mut seen = BTreeSet::new();
    watch.resume(|event| {
        let name = event["result"]["object"]["metadata"]["name"].as_str();
        seen.extend(name.filter(|name| name.starts_with("old-")).map(str::to_owned));
        seen.len() < workflows
    })
}

pub(super) fn watch(trial: &Trial, share: usize) -> Result<()> {
    let (workflows, watches, lists) = (200 / share, 1000 / share, 100 / share);
    trial.prepare(|| create_finished(trial.stack()?, 0..workflows, LARGE_NODES))?;
    let rest = trial.rest()?;
    let stall = |count, path: String| (0..count).map(|_| rest.stall(&path)).collect::<Result<Vec<_>>>();
    let (mut watching, _listing) = (stall(watches, rest.events())?, stall(lists, rest.workflows())?);
    sleep(Duration::from_secs(3));
    catch_up(watching.swap_remove(0), workflows).context("the first watch could not read on")?;
    let [(_, coordinator), _] = trial.records();
    let peak = coordinator.peak_bytes >> 20;
    let finding = format!(
        "{watches} watches and {lists} lists stalled among {workflows} Workflows: {peak} MiB, of {WATCH_MEBIBYTES}"
    );
    trial.judge(peak <= WATCH_MEBIBYTES, finding);
    Ok(())
}

pub(super) fn crons(trial: &Trial, share: usize) -> Result<()> {
    let stack = trial.stack()?;
    let coordinator = || stack.coordinator(0).process_id().map_or(0.0, cpu_seconds);
    let spent = || super::api_server_seconds(stack) + coordinator();
    // The time to allow for creating each. The first round measures it for the second.
    let mut allowance = Duration::from_millis(50);
    let mut cost = |count: usize| {
        let due = trial.prepare(|| {
            let began = Instant::now();
            let due = began + Duration::from_secs(2) + allowance * count as u32;
            create_crons(stack, &format!("of-{count}"), count, due)?;
            allowance = 2 * began.elapsed() / count as u32;
            ensure!(Instant::now() < due, "{count} crons took too long to create");
            sleep(due.saturating_duration_since(Instant::now()));
            Ok(due)
        })?;
        let (seconds, lists) = (spent(), requests(stack, "list")?);
        let finished = format!("SELECT count(*) FROM runs WHERE name LIKE 'of-{count}-%' AND settled");
        trial.wait_for("every cron has run", || Ok((trial.count(&finished)? >= count).then_some(())))?;
        anyhow::Ok((spent() - seconds, due.elapsed(), requests(stack, "list")? - lists))
    };
    let count = 1000 / share;
    let ((small, ..), (large, took, lists)) = (cost(count / 10)?, cost(count)?);
    let finding = format!(
        "{count} crons ran in {took:.1?} with {lists} lists, for {large:.1} s of the API server's and the \
         coordinator's CPU: {:.1} times a tenth's, of 12",
        large / small
    );
    trial.judge(large <= 12.0 * small, finding);
    Ok(())
}

pub(super) fn list(trial: &Trial, share: usize) -> Result<()> {
    let (count, rest) = (4000 / share, trial.rest()?);
    let timed = |query: &str| {
        let began = Instant::now();
        let list = rest.get(&format!("{}?{query}", rest.workflows()))?;
        anyhow::Ok((began.elapsed(), list["items"].as_array().map_or(0, Vec::len)))
    };
    let page = |indices: Range<usize>| {
        trial.prepare(|| create_finished(trial.stack()?, indices, 3))?;
        let times = (0..SAMPLES).map(|_| Ok(timed(&format!("listOptions.limit={}", PAGE / share))?.0));
        anyhow::Ok(spread(times.collect::<Result<_>>()?).0)
    };
    let (small, large) = (page(0..count / 10)?, page(count / 10..count)?);
    let ratio = large.div_duration_f64(small);
    let finding = format!(
        "A page of {} among {count}: {large:.1?}, {ratio:.2} times that among a tenth, of 3",
        PAGE / share
    );
    trial.judge(ratio <= 3.0, finding);
    let (took, items) = timed("")?;
    trial.judge(items >= count, format!("The whole list: {items} items in {took:.2?}"));
    Ok(())
}
