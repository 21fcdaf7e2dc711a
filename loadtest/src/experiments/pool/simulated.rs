//! The trials with simulated pods, which speak the real protocol and start no process.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::workload::{ITEM, Loop};
use super::{Options, judge, start};
use crate::bench::{self, Figures};
use crate::experiments::kept_promises;
use crate::kubelet::Tally;
use crate::stack::{Builder, Stack};
use crate::table::Bound::{AtLeast, AtMost};

const SERVERS: [&str; 2] = ["coordinator", "worker"];
/// Few, since the floor is quickest then.
const FLOOR_PODS: &str = "3000";
const WIDE_PODS: usize = 1000;
const WIDE_ITEMS: usize = 100_000;
const MIXED_PODS: usize = 100;
const MIXED_ITEMS: usize = 3000;

#[derive(Parser)]
struct Floor {
    #[command(flatten)]
    floor: bench::Options,
}

fn measure(stack: &Stack, work: &Loop, name: &str) -> Result<(Figures, Tally)> {
    let figures = work.measure(stack, name)?;
    let tally = stack.kubelet().take_tally();
    ensure!(tally.items == figures.pods, "the pods ran {} items of {}", tally.items, figures.pods);
    Ok((figures, tally))
}

pub fn protocol(options: &Options) -> Result<bool> {
    let stack = start(options, |builder| builder.simulated_pools().coordinators(2))?;
    let work = Loop::counted(options.items, options.pods, &["true", ITEM]);
    let Floor { floor } = Floor::try_parse_from(["", "--contender", "floor", "--pods", FLOOR_PODS])?;
    let (mut ratios, mut shares) = (Vec::new(), Vec::new());
    for round in 0..options.rounds.get() {
        let theirs = bench::run(&floor)?.figures.rate();
        println!("the floor: {theirs:.0} pods a second");
        let (ours, _) = measure(&stack, &work, &format!("protocol-{round}"))?;
        ratios.push(ours.rate() / theirs);
        // The standby serves the pods, and counts on neither side.
        let cpu = ours.cpu(&["coordinator-0"]).zip(ours.cpu(&["coordinator-0", "worker"]));
        shares.push(cpu.map(|(leader, all)| 100.0 * leader / all).context("the servers were not measured")?);
    }
    Ok(judge("Rate, against the floor", ratios, AtLeast(25.0))
        & judge("The leader's share of CPU, in %", shares, AtMost(10.0))
        & kept_promises(&stack)?)
}

pub fn wide(options: &Options) -> Result<bool> {
    let stack = start(options, Builder::simulated_pools)?;
    let work = Loop::counted(WIDE_ITEMS, WIDE_PODS, &["sleep", "1"]);
    let busy = |round| {
        let (_, Tally { busy, alive, .. }) = measure(&stack, &work, &format!("wide-{round}"))?;
        Ok(100.0 * busy.div_duration_f64(alive))
    };
    let shares = (0..options.rounds.get()).map(busy).collect::<Result<_>>()?;
    Ok(judge("The pods' time in items, in %", shares, AtLeast(95.0)) & kept_promises(&stack)?)
}

pub fn mixed(options: &Options) -> Result<bool> {
    let stack = start(options, Builder::simulated_pools)?;
    let against_ideal = |round| {
        // As many in each of the three powers of ten.
        let mut random = Xoshiro256PlusPlus::seed_from_u64(round as u64);
        let seconds: Vec<_> = (0..MIXED_ITEMS).map(|_| 10_f64.powf(random.random_range(-2.0..1.0))).collect();
        let items = seconds.iter().map(|seconds| format!("{seconds:.3}")).collect();
        let work = Loop::listed(items, MIXED_PODS, &["sleep", ITEM]);
        let (figures, tally) = measure(&stack, &work, &format!("mixed-{round}"))?;
        let longest = seconds.into_iter().fold(0.0, f64::max);
        Ok((figures.seconds - longest) / (tally.busy.as_secs_f64() / MIXED_PODS as f64))
    };
    let ratios = (0..options.rounds.get()).map(against_ideal).collect::<Result<_>>()?;
    Ok(judge("Time less the longest item, against the ideal", ratios, AtMost(1.1)) & kept_promises(&stack)?)
}

pub fn growth(options: &Options) -> Result<bool> {
    let run = |items| -> Result<_> {
        let stack = start(options, Builder::simulated_pools)?;
        let (figures, _) = measure(&stack, &Loop::counted(items, options.pods, &["true", ITEM]), "growth")?;
        let memory = figures.mebibytes(&SERVERS).context("the servers were not measured")?;
        Ok((figures.seconds, memory, kept_promises(&stack)?))
    };
    let (small, large) = (run(options.large / 10)?, run(options.large)?);
    Ok(judge("Time, at ten times the items", vec![large.0 / small.0], AtMost(11.0))
        & judge("Memory, at ten times the items", vec![large.1 / small.1], AtMost(1.5))
        & small.2
        & large.2)
}
