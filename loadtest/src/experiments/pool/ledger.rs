//! Real items through faults. Each attempt appends to a file, which shows what ran, whatever Tiphys says.

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::workload::{Loop, follow};
use super::{Options, start};
use crate::experiments::{judged, kept_promises};
use crate::faults::Schedule;

const FAULT_LENGTH: Duration = Duration::from_secs(5);

pub(super) fn run(options: &Options, interval: Duration) -> Result<bool> {
    let stack = &start(options, |builder| builder.pools().workers(2).proxies())?;
    let ledger = stack.file("ledger", "")?;
    let command = ["/bin/sh", "-c", r#"echo "$1" >>"$0""#, &ledger, "{{inputs.parameters.item}} {{retries}}"];
    let mut manifest = Loop::counted(options.items, options.pods, &command).manifest("ledger");
    manifest["spec"]["templates"][1]["retryStrategy"] = json!({"limit": 10, "retryPolicy": "Always"});
    stack.create(manifest)?;
    let (began, mut faults, mut dealt) = (Instant::now(), Schedule::new(0, 1, 2), 0_u32);
    follow(stack, "ledger", || {
        if began.elapsed() < interval * (dealt + 1) {
            return Ok(());
        }
        dealt += 1;
        let say =
            |fault: &dyn std::fmt::Display| println!("{:6.0} s  {fault}", began.elapsed().as_secs_f64());
        match (dealt % 4, stack.kubelet().pods().into_iter().find(|pod| pod.is_running())) {
            (1, Some(victim)) => {
                say(&"kill -9 of a pool's pod");
                stack.kubelet().release(|pod| pod.name() == victim.name());
                Ok(())
            }
            (3, Some(victim)) => {
                say(&"deletion of a pool's pod");
                stack.api().delete(&stack.pod_path(victim.name())).map(drop)
            }
            _ => faults
                .next()
                .inspect(|fault| say(fault))
                .map_or(Ok(()), |fault| fault.inject(stack, FAULT_LENGTH)),
        }
    })?;

    let text = fs::read_to_string(ledger)?;
    let (lines, attempts) = (text.lines().count(), text.lines().collect::<HashSet<_>>());
    let items: HashSet<_> = attempts.iter().filter_map(|line| line.split(' ').next()).collect();
    let (twice, never) = (lines - attempts.len(), options.items - items.len());
    println!("\n{lines} attempts ran in {:.0} s, through {dealt} faults", began.elapsed().as_secs_f64());
    println!(
        "{twice} ran twice, and {never} items succeeded without running: {}",
        judged(twice + never == 0)
    );
    Ok(kept_promises(stack)? && twice + never == 0)
}
