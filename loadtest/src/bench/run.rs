//! Submits the workflows to a stack that is ready, injects faults, and follows the run to its end.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::meter::Meter;
use super::rival::Rival;
use super::{Drain, Figures, Options, Report, TICK, report};
use crate::checker::{History, Progress};
use crate::faults::{Fault, Schedule};
use crate::runtime::lock;
use crate::stack::Stack;

/// How often progress is printed when there is no terminal.
const LINE_EVERY: Duration = Duration::from_secs(10);
/// How long pods and finalizers may stay, without getting fewer, after the last final phase.
const TIDY_PATIENCE: Duration = Duration::from_secs(60);

fn progress_bar(pods: Option<usize>) -> Result<ProgressBar> {
    let template = match pods {
        Some(_) => "{elapsed_precise} {wide_bar} {human_pos}/{human_len} pods, {msg}, {eta} left",
        None => "{elapsed_precise} {human_pos} pods, {msg}",
    };
    Ok(ProgressBar::new(pods.unwrap_or(0) as u64).with_style(ProgressStyle::with_template(template)?))
}

pub(super) struct Run<'a> {
    options: &'a Options,
    stack: &'a Stack,
    rival: Option<Mutex<Rival>>,
    meter: Mutex<Meter>,
    workflows: usize,
    pods: Option<usize>,
    bar: ProgressBar,
    started: Instant,
    /// Set when the workflows have ended, or one of the run's threads has failed.
    over: AtomicBool,
}

impl<'a> Run<'a> {
    pub fn new(options: &'a Options, stack: &'a Stack, workflows: usize) -> Result<Self> {
        let pods = options.manifest.is_none().then_some(options.pods.get());
        let mut run = Self {
            options,
            stack,
            rival: Rival::start(options, stack)?.map(Mutex::new),
            meter: Mutex::default(),
            workflows,
            pods,
            bar: progress_bar(pods)?,
            started: Instant::now(),
            over: AtomicBool::new(false),
        };
        run.sample();
        lock(&run.meter).zero();
        run.started = Instant::now();
        Ok(run)
    }

    pub fn measure(self, objects: Vec<Value>) -> Result<Report> {
        let (figures, faults) = thread::scope(|scope| -> Result<_> {
            let submitter = scope.spawn(|| self.ending_on_error(self.submit(objects)));
            let saboteur = scope.spawn(|| self.ending_on_error(self.inject_faults()));
            let figures = self.follow();
            self.over.store(true, Ordering::Relaxed);
            submitter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            let faults = saboteur.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok((figures?, faults))
        })?;
        self.bar.finish_and_clear();
        if figures.finished {
            self.let_tidy()?;
        }
        self.sample();

        let Self { options, stack, .. } = self;
        let (writes, costs) = (stack.writes()?, lock(&self.meter).costs());
        let (verdict, phases) = stack.checker().history(|history| (history.verdict(), phases(history)))?;
        stack.health()?;
        Ok(Report {
            title: options.title(),
            figures: Figures {
                peak_pods: Some(verdict.peak_pods),
                writes: Some(writes.total()),
                costs,
                ..figures
            },
            phases,
            expected_pods: if options.terminate_at.is_none() { self.pods } else { None },
            pod_gc: options.pod_gc.is_some(),
            writes,
            pods_by_worker: stack.workers().iter().map(|worker| worker.pods_started()).collect(),
            faults,
            verdict,
        })
    }

    fn sample(&self) {
        let (mut meter, control_plane) = (lock(&self.meter), self.stack.control_plane());
        for server in self.stack.servers() {
            meter.process(server.name(), server.process_id());
        }
        if let Some(rival) = self.rival() {
            rival.measure(&mut meter);
        }
        meter.family("postgres", self.stack.postgres().process_id());
        meter.process("kube-apiserver", control_plane.api_server_id());
        meter.process("etcd", Some(control_plane.etcd_id()));
        meter.process("loadtest", Some(std::process::id()));
    }

    fn rival(&self) -> Option<MutexGuard<'_, Rival>> {
        self.rival.as_ref().map(lock)
    }

    fn ending_on_error<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.over.store(true, Ordering::Relaxed))
    }

    fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }

    fn submit(&self, objects: Vec<Value>) -> Result<()> {
        for object in objects.into_iter().take_while(|_| !self.is_over()) {
            self.stack.create(object)?;
        }
        self.rival().map_or(Ok(()), |mut rival| rival.begin(self.options, self.stack))
    }

    /// Shows progress until every workflow has ended, and returns the times.
    fn follow(&self) -> Result<Figures> {
        let Self { options, stack, .. } = *self;
        let outage = options.outage_at.map_or(0, |_| options.outage_seconds);
        let patience = Duration::from_secs(u64::from(options.patience) + u64::from(outage));
        let limit = options.time_limit.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
        let (mut last, mut moved_at, mut last_start) = (Progress::default(), self.started, self.started);
        let (mut sampled_at, mut printed) = (self.started, (self.started, 0));
        let (mut holding, mut terminated) = (options.all_at_once, None);
        while !self.is_over() && self.started.elapsed() < limit {
            let progress = stack.checker().progress();
            if progress.pods_started != last.pods_started {
                last_start = Instant::now();
            }
            if progress != last {
                (last, moved_at) = (progress, Instant::now());
            }
            if progress.workflows_finished >= self.workflows {
                break;
            }
            ensure!(moved_at.elapsed() < patience, "nothing has happened for {patience:?}");
            self.rival().map_or(Ok(()), |rival| rival.attend(options, stack, &progress))?;
            if sampled_at.elapsed() >= Duration::from_secs(1) {
                sampled_at = Instant::now();
                stack.health()?;
                self.rival().map_or(Ok(()), |mut rival| rival.health())?;
                self.sample();
                self.show(&progress, &mut printed);
                if holding && self.run_now(options.pods.get(), &progress) {
                    stack.kubelet().release_all();
                    holding = false;
                }
                if terminated.is_none()
                    && options.terminate_at.is_some_and(|pods| self.run_now(pods.get(), &progress))
                {
                    terminated = Some((Instant::now(), progress.pods_started));
                    self.terminate()?;
                }
            }
            sleep(TICK);
        }
        Ok(Figures {
            seconds: self.started.elapsed().as_secs_f64(),
            finished: last.workflows_finished >= self.workflows,
            pods: last.pods_ended,
            drain: terminated.map(|(at, live_pods)| Drain {
                live_pods,
                last_start_seconds: last_start.saturating_duration_since(at).as_secs_f64(),
                seconds: at.elapsed().as_secs_f64(),
            }),
            ..Figures::default()
        })
    }

    /// Whether this many pods are Running. The checker's count is the cheaper one.
    fn run_now(&self, pods: usize, progress: &Progress) -> bool {
        progress.pods_started >= pods && self.stack.kubelet().running() >= pods
    }

    fn terminate(&self) -> Result<()> {
        let workflow = self.stack.workflow_path(&self.options.shape.workflows(1)[0]);
        self.stack.api().patch(&workflow, &json!({"spec": {"shutdown": "Terminate"}}))?;
        self.rival().inspect(|rival| rival.terminate());
        Ok(())
    }

    /// `printed` is when the last line was printed, and how many pods had ended then.
    fn show(&self, progress: &Progress, printed: &mut (Instant, usize)) {
        let Progress { pods_created: made, pods_started: started, pods_ended: ended, .. } = *progress;
        let live = started - ended;
        self.bar.set_position(ended as u64);
        self.bar.set_message(format!("{live} live, {:.0} a second", self.bar.per_sec()));
        if self.bar.is_hidden() && printed.0.elapsed() >= LINE_EVERY {
            let rate = (ended - printed.1) as f64 / printed.0.elapsed().as_secs_f64();
            self.say(&format!("{ended} pods ended, {live} live, {made} made, {rate:.0} a second"));
            *printed = (Instant::now(), ended);
        }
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
            } else if let Some(every) = every
                && submitted
                && due <= Some(Instant::now())
            {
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
        self.sample();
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
            self.sample();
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
