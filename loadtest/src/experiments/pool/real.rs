//! The trials with real executors and processes.

use anyhow::{Context, Result};

use super::workload::{ITEM, Loop};
use super::{Options, judge, rivals, start};
use crate::experiments::kept_promises;
use crate::stack::{Builder, Stack};
use crate::table::Bound::{AtLeast, AtMost};
use crate::tools;

/// Twice what the node holds at once.
const OWN_PODS: usize = 220;

pub fn race(options: &Options) -> Result<bool> {
    let (stack, &Options { items, pods, .. }) = (start(options, Builder::pools)?, options);
    let (mut xargs, mut hyperqueue, mut writes) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..options.rounds.get() {
        let theirs = rivals::xargs(items, pods)?;
        println!("xargs: {theirs:.1} s");
        let before = stack.writes()?;
        let ours =
            Loop::counted(items, pods, &["/bin/true", ITEM]).measure(&stack, &format!("race-{round}"))?;
        xargs.push(ours.seconds / theirs);
        writes.push(ours.a_pod((stack.writes()? - before).total() as f64));
        if let Some(program) = &options.hyperqueue {
            let theirs = rivals::hyperqueue(program, items)?;
            println!("HyperQueue: {theirs:.1} s");
            hyperqueue.push(ours.seconds / theirs);
        }
    }
    Ok(judge("Time, against xargs", xargs, AtMost(1.5))
        & (hyperqueue.is_empty() || judge("Time, against HyperQueue", hyperqueue, AtMost(1.0)))
        & judge("API writes an item", writes, AtMost(0.01))
        & kept_promises(&stack)?)
}

pub fn on_node(options: &Options) -> Result<bool> {
    let stack = Stack::builder(tools::tiphys(options.subject.tiphys.as_deref())?).start_on_real_node();
    let stack = stack.context("this trial takes scripts/real-node")?;
    stack.wait_until_ready()?;
    let mut ratios = Vec::new();
    for round in 0..options.rounds.get() {
        let measure = |name: &str, items, pods| {
            Loop::counted(items, pods, &["/bin/true", ITEM]).measure(&stack, &format!("{name}-{round}"))
        };
        ratios.push(
            measure("pooled", options.items, options.pods)?.rate() / measure("own", OWN_PODS, 0)?.rate(),
        );
    }
    Ok(judge("Rate, against a pod an item", ratios, AtLeast(200.0)) & kept_promises(&stack)?)
}
