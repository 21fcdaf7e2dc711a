//! One measured run: what the `loadtest` program does.

mod meter;
mod options;
mod report;
mod shape;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use self::meter::Meter;
pub use self::meter::Usage;
pub use self::options::{Contender, Options};
pub use self::report::Report;
pub use self::shape::Shape;
use crate::checker::{History, Progress};
use crate::control_plane::{self, CONTENDER, ControlPlane};
use crate::faults::{Fault, Schedule};
use crate::floor::{self, Floor};
use crate::kubelet::{Lasts, Script};
use crate::postgres::{Durability, Postgres};
use crate::runtime::lock;
use crate::stack::{Stack, parse_manifest};

/// The resolution of the measured time.
const TICK: Duration = Duration::from_millis(20);
/// How often progress is printed when there is no terminal.
const LINE_EVERY: Duration = Duration::from_secs(10);
/// How long pods and finalizers may stay, without getting fewer, after the last final phase.
const TIDY_PATIENCE: Duration = Duration::from_secs(60);

/// Starts everything, runs the workflows, and stops everything. An error means that they did not end.
pub fn run(options: &Options) -> Result<Report> {
    let objects = objects(options)?;
    let workflows = objects.iter().filter(|object| object["kind"] == "Workflow").count();
    ensure!(workflows > 0, "the manifest has no Workflow");
    let stack = start(options)?;
    let pods = options.manifest.is_none().then_some(options.pods.get());
    let run = Run {
        options,
        meter: Mutex::new(Meter::start(&stack)),
        stack: &stack,
        workflows,
        pods,
        bar: progress_bar(pods)?,
        started: Instant::now(),
        over: AtomicBool::new(false),
    };
    run.measure(objects).map_err(|error| anyhow::anyhow!("{error:#}\n{}", stack.diagnosis()))
}

fn objects(options: &Options) -> Result<Vec<Value>> {
    let pods = options.pods.get();
    let mut objects = match &options.manifest {
        Some(file) => {
            let text = std::fs::read_to_string(file).map_err(anyhow::Error::from);
            text.and_then(|text| parse_manifest(&text)).with_context(|| file.display().to_string())?
        }
        None => options.shape.workflows(pods).iter().map(|name| options.shape.manifest(name, pods)).collect(),
    };
    for workflow in objects.iter_mut().filter(|object| object["kind"] == "Workflow") {
        let spec = workflow["spec"].as_object_mut().context("a Workflow has no spec")?;
        spec.extend(options.parallelism.map(|most| ("parallelism".to_owned(), json!(most))));
        spec.extend(
            options.pod_gc.iter().map(|strategy| ("podGC".to_owned(), json!({"strategy": strategy}))),
        );
    }
    // Templates and ConfigMaps go first, and the sort keeps the order of the rest.
    objects.sort_by_key(|object| object["kind"] == "Workflow");
    Ok(objects)
}

fn start(options: &Options) -> Result<Stack> {
    let tiphys = match &options.tiphys {
        Some(path) => path.clone(),
        None => std::env::current_exe()?.with_file_name("tiphys"),
    };
    let mut builder = Stack::builder(&tiphys).coordinators(0).workers(0);
    if options.contender == Contender::Tiphys {
        ensure!(tiphys.is_file(), "{} does not exist: build it, or name it with --tiphys", tiphys.display());
        builder = builder
            .coordinators(options.coordinators.get())
            .workers(options.workers.get())
            .coordinator_flags(&options.coordinator_arg)
            .worker_flags(["--qps".to_owned(), options.qps.to_string()])
            .worker_flags(&options.worker_arg);
    }
    if let Some(pods) = options.shard_size {
        builder = builder.shard_size(pods.get());
    }
    if let Some(seconds) = options.lease_seconds {
        builder = builder.lease_seconds(seconds);
    }
    if let Some(folder) = &options.logs {
        builder = builder.logs(folder.clone());
    }
    // They cost CPU, so a plain benchmark goes without.
    if options.faults.is_some() {
        builder = builder.proxies();
    }
    let running = if options.all_at_once {
        Lasts::UntilTold
    } else {
        Lasts::For(Duration::from_millis(options.pod_time))
    };
    builder = builder.script(move |_| Script { running, ..Script::default() });

    let memory_limit = Some(options.api_server_memory.clone());
    let control_plane =
        ControlPlane::start_with(control_plane::Options { memory_limit, ..Default::default() })?;
    let stack = builder.start_on(control_plane, Postgres::start_with(Durability::Disk)?)?;
    stack.wait_until_ready()?;
    Ok(stack)
}

fn progress_bar(pods: Option<usize>) -> Result<ProgressBar> {
    let template = match pods {
        Some(_) => "{elapsed_precise} {wide_bar} {human_pos}/{human_len} pods, {msg}, {eta} left",
        None => "{elapsed_precise} {human_pos} pods, {msg}",
    };
    Ok(ProgressBar::new(pods.unwrap_or(0) as u64).with_style(ProgressStyle::with_template(template)?))
}

struct Run<'a> {
    options: &'a Options,
    stack: &'a Stack,
    meter: Mutex<Meter>,
    workflows: usize,
    pods: Option<usize>,
    bar: ProgressBar,
    started: Instant,
    /// Set when the workflows have ended, or one of the run's threads has failed.
    over: AtomicBool,
}

impl Run<'_> {
    fn measure(self, objects: Vec<Value>) -> Result<Report> {
        let floor = Mutex::new(None);
        let (time, faults) = thread::scope(|scope| -> Result<_> {
            let submitter = scope.spawn(|| self.ending_on_error(self.submit(objects, &floor)));
            let saboteur = scope.spawn(|| self.ending_on_error(self.inject_faults()));
            let time = self.follow(&floor);
            self.over.store(true, Ordering::Relaxed);
            submitter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            let faults = saboteur.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok((time?, faults))
        })?;
        self.bar.finish_and_clear();
        self.let_tidy()?;

        let Self { options, stack, .. } = self;
        let (verdict, phases) = stack.checker().history(|history| (history.verdict(), phases(history)))?;
        stack.health()?;
        let mut meter = self.meter.into_inner()?;
        meter.sample(stack);
        Ok(Report {
            title: title(options),
            time,
            phases,
            expected_pods: self.pods,
            pod_gc: options.pod_gc.is_some(),
            writes: stack.writes()?,
            usage: meter.usage,
            pods_by_worker: stack
                .workers()
                .iter()
                .map(|it| (it.name().to_owned(), it.pods_started()))
                .collect(),
            faults,
            verdict,
        })
    }

    fn ending_on_error<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.over.store(true, Ordering::Relaxed))
    }

    fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }

    fn submit(&self, objects: Vec<Value>, floor: &Mutex<Option<Floor>>) -> Result<()> {
        let Options { shape, pods, parallelism, flaw, .. } = *self.options;
        for object in objects.into_iter().take_while(|_| !self.is_over()) {
            self.stack.create(object)?;
        }
        if self.options.contender == Contender::Floor {
            let plan = floor::Plan {
                workflows: shape.workflows(pods.get()),
                stages: shape.stages(pods.get()),
                parallelism: parallelism.map(Into::into),
                delete_pods: self.options.pod_gc.is_some(),
                flaw,
            };
            let api = self.stack.control_plane().api(CONTENDER)?;
            *lock(floor) = Some(Floor::start(api, self.stack.namespace(), plan));
        }
        Ok(())
    }

    /// Shows progress until every workflow has ended, and returns how long that took.
    fn follow(&self, floor: &Mutex<Option<Floor>>) -> Result<Duration> {
        let outage = self.options.outage_at.map_or(0, |_| self.options.outage_seconds);
        let patience = Duration::from_secs(u64::from(self.options.patience) + u64::from(outage));
        let (mut last, mut moved_at) = (Progress::default(), self.started);
        let (mut sampled_at, mut printed_at, mut printed_pods) = (self.started, self.started, 0);
        let mut holding = self.options.all_at_once;
        while !self.is_over() {
            let progress = self.stack.checker().progress();
            if progress.workflows_finished >= self.workflows {
                break;
            }
            if progress != last {
                (last, moved_at) = (progress, Instant::now());
            }
            ensure!(moved_at.elapsed() < patience, "nothing has happened for {patience:?}");
            if holding && Some(progress.pods_started) >= self.pods {
                self.stack.kubelet().release_all();
                holding = false;
            }
            let live = progress.pods_started - progress.pods_ended;
            if sampled_at.elapsed() >= Duration::from_secs(1) {
                sampled_at = Instant::now();
                self.stack.health()?;
                lock(floor).as_ref().map_or(Ok(()), Floor::health)?;
                lock(&self.meter).sample(self.stack);
                self.bar.set_position(progress.pods_ended as u64);
                self.bar.set_message(format!("{live} live, {:.0} a second", self.bar.per_sec()));
            }
            if self.bar.is_hidden() && printed_at.elapsed() >= LINE_EVERY {
                let rate = (progress.pods_ended - printed_pods) as f64 / printed_at.elapsed().as_secs_f64();
                let Progress { pods_created: made, pods_ended: ended, .. } = progress;
                self.say(&format!("{ended} pods ended, {live} live, {made} made, {rate:.0} a second"));
                (printed_at, printed_pods) = (Instant::now(), ended);
            }
            sleep(TICK);
        }
        Ok(self.started.elapsed())
    }

    /// One fault at a time, each repaired before the next. Returns their number.
    fn inject_faults(&self) -> Result<usize> {
        let Self { options, stack, .. } = *self;
        let mut schedule = Schedule::new(options.seed, stack.coordinators().len(), stack.workers().len());
        let mut outage_at = options.outage_at.map(|percent| options.pods.get() * usize::from(percent) / 100);
        let every = options.faults.map(|seconds| Duration::from_secs(seconds.into()));
        let mut due = every.map(|every| self.started + every);
        let mut injected = 0;
        while !self.is_over() {
            let progress = stack.checker().progress();
            // The submitter does not retry, as a user's client would not.
            let submitted = progress.workflows >= self.workflows;
            if outage_at.take_if(|pods| progress.pods_ended >= *pods).is_some() {
                self.inject(Fault::KillDatabase, Duration::from_secs(options.outage_seconds.into()))?;
                injected += 1;
            } else if let Some(every) = every.filter(|_| submitted && due <= Some(Instant::now())) {
                self.inject(schedule.next().context("the faults ran out")?, every / 2)?;
                injected += 1;
                // However long the repair took, the run gets the other half of the time to itself.
                due = Some(Instant::now() + every / 2);
            }
            sleep(TICK);
        }
        if outage_at.is_some() && stack.checker().progress().workflows_finished >= self.workflows {
            bail!("the run ended before the outage could begin: use more pods, or an earlier --outage-at");
        }
        Ok(injected)
    }

    fn inject(&self, fault: Fault, lasting: Duration) -> Result<()> {
        self.say(&format!(
            "fault at {} pods: {fault}, for {lasting:?}",
            self.stack.checker().progress().pods_ended
        ));
        lock(&self.meter).sample(self.stack);
        fault.inject(self.stack, lasting).with_context(|| fault.to_string())
    }

    /// Garbage collection may come after the final phase.
    fn let_tidy(&self) -> Result<()> {
        let (mut last, mut moved_at) = (None, Instant::now());
        loop {
            let left = self.stack.checker().history(History::leftovers)?;
            if last.replace(left) != Some(left) {
                moved_at = Instant::now();
            }
            if report::is_tidy(&left, self.options.pod_gc.is_some()) || moved_at.elapsed() > TIDY_PATIENCE {
                return Ok(());
            }
            lock(&self.meter).sample(self.stack);
            sleep(Duration::from_secs(1));
        }
    }

    fn say(&self, line: &str) {
        self.bar.suspend(|| eprintln!("{:5} s  {line}", self.started.elapsed().as_secs()));
    }
}

fn phases(history: &History) -> BTreeMap<String, usize> {
    let mut phases = BTreeMap::new();
    for workflow in history.workflows() {
        *phases.entry(workflow.phase.clone()).or_default() += 1;
    }
    phases
}

fn title(options: &Options) -> String {
    let work = match &options.manifest {
        Some(file) => file.display().to_string(),
        None => format!("{} pods, {:?}", options.pods, options.shape).to_lowercase(),
    };
    match options.contender {
        Contender::Tiphys => format!("Tiphys with {} workers: {work}", options.workers),
        Contender::Floor => format!("The floor: {work}"),
    }
}
