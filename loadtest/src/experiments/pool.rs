//! A loop in a pool, with real executors and processes: its time against `xargs`, or its ledger through faults.

use std::collections::HashSet;
use std::fs;
use std::num::NonZeroUsize;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Subject, judged};
use crate::bench::Meter;
use crate::faults::Schedule;
use crate::stack::{PATIENCE, Stack};
use crate::tools;

const AGAINST_XARGS: f64 = 1.5;
const WRITES_AN_ITEM: f64 = 0.01;
const FAULT_LENGTH: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    #[arg(long, default_value = "150000")]
    items: usize,
    /// The size of the pool, and the processes that `xargs` runs at once.
    #[arg(long, default_value = "4")]
    pods: usize,
    /// The median counts.
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// In place of the race: one run with a fault this often, whose items each write to a ledger.
    #[arg(long, value_name = "SECONDS")]
    fault_every: Option<u64>,
}

pub(super) fn run(options: &Options) -> Result<(Stack, bool)> {
    let mut stack = options.subject.start(|builder| match options.fault_every {
        Some(_) => builder.pools().workers(2).proxies(),
        None => builder.pools(),
    })?;
    use_tls(&mut stack)?;
    println!(
        "{} items in {} pods (real executors and processes, scripted kubelet)\n",
        options.items, options.pods
    );
    let met = match options.fault_every {
        Some(seconds) => endure(&stack, options, Duration::from_secs(seconds))?,
        None => race(&stack, options)?,
    };
    Ok((stack, met))
}

fn use_tls(stack: &mut Stack) -> Result<()> {
    let (certificate, key) = (stack.file("api.crt", "")?, stack.file("api.key", "")?);
    tools::write_certificate(&certificate, &key)?;
    let coordinator = stack.coordinator_mut(0);
    let url = format!("https://{}", coordinator.http_address().context("a coordinator has an API")?);
    for (flag, value) in [
        ("--http-certificate", &certificate),
        ("--http-key", &key),
        ("--api-ca", &certificate),
        ("--api-url", &url),
    ] {
        coordinator.set_flag(flag, value);
    }
    coordinator.terminate()?;
    coordinator.restart()?;
    stack.wait_until_ready()?;
    stack.wait_for_balance()
}

fn manifest(name: &str, options: &Options, command: &[&str], retry: &Value) -> Value {
    let arguments = json!({"parameters": [{"name": "n", "value": "{{item}}"}]});
    let sequence = json!({"count": options.items.to_string()});
    json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Workflow",
        "metadata": {"name": name},
        "spec": {"entrypoint": "main", "templates": [
            {"name": "main", "steps": [[{"name": "a", "template": "work", "arguments": arguments, "withSequence": sequence}]]},
            {
                "name": "work",
                "metadata": {"annotations": {"tiphys.io/pool": options.pods.to_string()}},
                "inputs": {"parameters": [{"name": "n"}]},
                "retryStrategy": retry,
                "container": {"image": "none", "command": command},
            },
        ]},
    })
}

/// Until it has succeeded. `meanwhile` is called now and then.
fn follow(stack: &Stack, name: &str, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
    let (mut progress, mut since) = (String::new(), Instant::now());
    loop {
        let progress_now = stack.checker().progress();
        if progress_now.workflows_finished == progress_now.workflows && stack.workflow(name)?.is_finished() {
            return stack.wait_for_phase(name, "Succeeded").map(drop);
        }
        if since.elapsed() > PATIENCE {
            let now = stack.workflow(name)?.status.progress;
            ensure!(now != progress, "{name} is stuck\n{}", stack.diagnosis());
            (progress, since) = (now, Instant::now());
        }
        meanwhile()?;
        sleep(TICK);
    }
}

fn race(stack: &Stack, options: &Options) -> Result<bool> {
    let (items, mut ours, mut theirs) = (options.items as f64, Vec::new(), Vec::new());
    let writes_before = stack.writes()?;
    for round in 0..options.rounds.get() {
        let began = Instant::now();
        let script = format!("seq {} | xargs -n 1 -P {} /bin/true", options.items, options.pods);
        tools::output(Command::new("sh").args(["-c", &script]).env_clear().env("PATH", "/usr/bin:/bin"))?;
        theirs.push(began.elapsed().as_secs_f64());

        let mut meter = Meter::default();
        let read = |meter: &mut Meter| {
            stack.servers().for_each(|server| meter.process(server.name(), server.process_id()));
            meter.family("PostgreSQL", stack.postgres().process_id());
        };
        read(&mut meter);
        meter.zero();
        let (name, began) = (format!("race-{round}"), Instant::now());
        stack.create(manifest(&name, options, &["/bin/true", "{{inputs.parameters.n}}"], &Value::Null))?;
        follow(stack, &name, || Ok(()))?;
        ours.push(began.elapsed().as_secs_f64());
        read(&mut meter);
        println!("xargs {:.1} s, Tiphys {:.1} s", theirs[round], ours[round]);
        for cost in meter.costs() {
            let (micros, mebibytes) = (cost.cpu_seconds * 1e6 / items, cost.peak_bytes >> 20);
            println!("  {:14} {micros:5.0} µs of CPU an item, {mebibytes} MiB", cost.name);
        }
    }
    let [ours, theirs] = [ours, theirs].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    let writes = (stack.writes()? - writes_before).total() as f64 / items / options.rounds.get() as f64;
    let (is_quick, is_light) = (ours <= AGAINST_XARGS * theirs, writes < WRITES_AN_ITEM);
    println!("\n{:.0} items a second, against {:.0} for xargs", items / ours, items / theirs);
    println!("{:.2} × its time, target {AGAINST_XARGS}: {}", ours / theirs, judged(is_quick));
    println!("{writes:.5} API writes an item, target {WRITES_AN_ITEM}: {}", judged(is_light));
    Ok(is_quick && is_light)
}

fn endure(stack: &Stack, options: &Options, interval: Duration) -> Result<bool> {
    let ledger = stack.file("ledger", "")?;
    let command = ["/bin/sh", "-c", r#"echo "$1" >>"$0""#, &ledger, "{{inputs.parameters.n}} {{retries}}"];
    stack.create(manifest("ledger", options, &command, &json!({"limit": 10, "retryPolicy": "Always"})))?;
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
    Ok(twice + never == 0)
}
