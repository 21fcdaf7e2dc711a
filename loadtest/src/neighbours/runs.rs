//! The rows in which a workflow is the load. `share` is 1 at full size, and 10 at a tenth.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::trial::{Ended, Trial};
use super::workloads;

const GATHER_LIMIT: &str = "128 MiB";
const TERMINATION: Duration = Duration::from_secs(2);

impl Ended {
    /// The run's message, and those of its failures.
    fn messages(&self) -> Vec<&str> {
        let failures = self.summary["failures"].as_array().into_iter().flatten();
        let all = [&self.summary["run"]].into_iter().chain(failures);
        all.filter_map(|part| part["message"].as_str()).filter(|text| !text.is_empty()).collect()
    }

    fn pods(&self, phase: &str) -> usize {
        self.summary["pods"][phase].as_u64().unwrap_or(0) as usize
    }
}

fn succeed(trial: &Trial, workflow: &Value) -> Result<Ended> {
    let ended = trial.run(workflow)?;
    let name = &workflow["metadata"]["name"];
    ensure!(ended.phase == "Succeeded", "{name} ended {}: {}", ended.phase, ended.messages().join("; "));
    Ok(ended)
}

fn succeed_with(trial: &Trial, workflow: &Value, pods: usize) -> Result<()> {
    let ended = succeed(trial, workflow)?;
    let ran = ended.pods("succeeded");
    trial.judge(ran == pods, format!("Succeeded in {:.1?}, with {ran} pods of {pods}", ended.took));
    Ok(())
}

fn end_at_limit(trial: &Trial, workflow: &Value, limits: &[&str]) -> Result<()> {
    let ended = trial.run(workflow)?;
    let messages = ended.messages();
    let named = messages.iter().find(|message| limits.iter().any(|limit| message.contains(limit)));
    let shown = named.or(messages.first()).unwrap_or(&"no message");
    let finding = format!("{} in {:.1?}: {shown:.160}", ended.phase, ended.took);
    trial.judge(ended.phase != "Succeeded" && named.is_some(), finding);
    Ok(())
}

pub fn pick(trial: &Trial, share: usize) -> Result<()> {
    let items = 150_000 / share;
    let plain = succeed(trial, &workloads::plain_loop("plain", items))?.took;
    let picking = succeed(trial, &workloads::picking("picking", items))?.took;
    let ratio = picking.div_duration_f64(plain);
    trial.judge(
        ratio <= 2.0,
        format!("Succeeded in {picking:.1?}, {ratio:.2} times a plain loop's {plain:.1?}, of 2"),
    );
    Ok(())
}

pub fn param(trial: &Trial, share: usize) -> Result<()> {
    let items = 1_500_000 / share;
    succeed_with(trial, &workloads::long_list("long-list", items), items + 1)
}

pub fn retry(trial: &Trial, share: usize) -> Result<()> {
    /// Those that do not wait, and some that do, each with its group and its step.
    const MOST_NODES: usize = 100;
    let (rest, span) = (trial.rest()?, Duration::from_secs(if share == 1 { 10 } else { 3 }));
    let name = rest.submit(&workloads::endless_retry("endless"))?;
    sleep(span);
    let nodes =
        trial.count("SELECT count(*) FROM nodes JOIN runs ON runs.id = run WHERE runs.name = 'endless'")?;
    trial.judge((1..=MOST_NODES).contains(&nodes), format!("{nodes} nodes after {span:?}, of {MOST_NODES}"));
    trial.wait_for("`why` names the backoff", || {
        Ok(trial.rest()?.summary(&name)?["why"].to_string().contains("Backoff").then_some(()))
    })?;
    let began = Instant::now();
    trial.rest()?.terminate(&name)?;
    let (phase, took) = (trial.wait_for_end(&name)?, began.elapsed());
    let finding = format!("Named by `why`, and {phase} {took:.2?} after terminate, of {TERMINATION:?}");
    trial.judge(took <= TERMINATION, finding);
    Ok(())
}

pub fn gather(trial: &Trial, share: usize) -> Result<()> {
    let items = 3000 / share;
    succeed_with(trial, &workloads::gathered_records("gathering", items, 500), items + 1)
}

/// A tenth of the items have larger results, so that they still pass the limit.
pub fn too_much(trial: &Trial, share: usize) -> Result<()> {
    let bytes = if share == 1 { 20 << 10 } else { 40 << 10 };
    end_at_limit(trial, &workloads::gathered_texts("too-much", 40_000 / share, bytes), &[GATHER_LIMIT])
}

pub fn defaulted(trial: &Trial, share: usize) -> Result<()> {
    let workflow = workloads::gathered_or_default("defaulted", 1400 / share, share * (100 << 10));
    end_at_limit(trial, &workflow, &[GATHER_LIMIT])
}

/// Ten times the failures may cost twenty times as much. Were the cost quadratic, it would be a hundred.
pub fn failures(trial: &Trial, share: usize) -> Result<()> {
    let cost = |items: usize| {
        let before = trial.database_bytes()?;
        let ended = trial.run(&workloads::reported_failures(&format!("failures-{items}"), items))?;
        let (failed, reported) = (ended.pods("failed"), ended.pods("succeeded"));
        ensure!(
            failed == items && reported >= items,
            "{failed} of {items} pods failed, and {reported} were reported: {}",
            ended.messages().join("; ")
        );
        Ok((ended.took, trial.database_bytes()?.saturating_sub(before)))
    };
    let items = 45_000 / share;
    let (small, large) = (cost(items / 10)?, cost(items)?);
    let (time, bytes) = (large.0.div_duration_f64(small.0), large.1 as f64 / small.1 as f64);
    let finding = format!(
        "{items} failures in {:.1?}: {time:.1} times the time of a tenth and {bytes:.1} times its bytes, of 20",
        large.0
    );
    trial.judge(time <= 20.0 && bytes <= 20.0, finding);
    Ok(())
}

pub fn recursion(trial: &Trial, _: usize) -> Result<()> {
    end_at_limit(trial, &workloads::forking_recursion("recursion"), &["limit", "depth"])
}

pub fn memoize(trial: &Trial, share: usize) -> Result<()> {
    let items = 150_000 / share;
    let small = succeed(trial, &workloads::memoized_loop("small", items / 10, "small"))?.took;
    let large = succeed(trial, &workloads::memoized_loop("large", items, "large"))?.took;
    let ratio = large.div_duration_f64(10 * small);
    trial.judge(
        ratio <= 2.0,
        format!("{items} items in {large:.1?}, each in {ratio:.2} times the time of a tenth, of 2"),
    );
    let again = succeed(trial, &workloads::memoized_loop("again", items, "large"))?;
    let pods = again.pods("total");
    trial.judge(pods == 0, format!("Run again in {:.1?}, with {pods} pods", again.took));
    Ok(())
}

/// What a memoized item costs the API server, and that its ConfigMap still stands for the cache.
pub fn cache(trial: &Trial, share: usize) -> Result<()> {
    let stack = trial.stack()?;
    let run = |name: &str, items: usize, cache: &str| {
        let before = super::api_server_seconds(stack);
        succeed(trial, &workloads::memoized_loop(name, items, cache))?;
        let cost = (super::api_server_seconds(stack) - before) * 1000.0 / items as f64;
        let is_its = |step: &str| step.starts_with(&format!("{name}["));
        anyhow::Ok((cost, stack.checker().history(|it| it.pods().filter(|pod| is_its(&pod.step)).count())?))
    };
    let (few, many) = (100 / share, 1000 / share);
    let ((small, _), (large, _)) = (run("small", few, "small")?, run("large", many, "large")?);
    let finding =
        format!("API server's CPU an item: {small:.1} ms among {few}, {large:.1} ms among {many}, of twice");
    trial.judge(large <= 2.0 * small, finding);
    let (_, remembered) = run("again", few, "small")?;
    stack.api().delete(&format!("/api/v1/namespaces/{}/configmaps/small", stack.namespace()))?;
    let (_, cleared) = run("cleared", few, "small")?;
    let finding = format!("Run again: {remembered} pods. After the ConfigMap's deletion: {cleared} of {few}");
    trial.judge((remembered, cleared) == (0, few), finding);
    Ok(())
}
