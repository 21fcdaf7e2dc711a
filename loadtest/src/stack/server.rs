//! One coordinator or worker: a process that can be signalled, restarted and scraped.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::metrics::Metrics;
use crate::ports::Port;
use crate::process::{self, Process, Signal};
use crate::proxy::{Condition, Proxy};
use crate::runtime::{block_on, lock};
use crate::watchdog::{Record, Ticker, Watchdog};

/// A connection that a stack with proxies can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Database,
    Kubernetes,
    /// From all workers to one coordinator. They share one address: see [`Condition::CutButNewest`].
    Workers,
}

#[derive(Debug, Default)]
struct State {
    /// `None` after it was ended on purpose.
    process: Option<Process>,
    /// What started it, so that the watchdog can do so again.
    command: Option<Command>,
    paused: bool,
    /// Its count of started pods at the last scrape, and the sum of that over its earlier processes.
    pods_started: u64,
    pods_started_before: u64,
}

#[derive(Debug)]
pub struct Server {
    name: String,
    program: PathBuf,
    log: PathBuf,
    pub(super) arguments: Vec<OsString>,
    pub(super) environment: Vec<(String, String)>,
    pub(super) metrics_port: Port,
    pub(super) http: Option<SocketAddr>,
    pub(super) ports: Vec<Port>,
    pub(super) proxies: Vec<(Link, Proxy)>,
    watchdog: Option<(Arc<Watchdog>, Ticker)>,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub(super) fn new(name: String, program: &Path, logs: &Path) -> Result<Self> {
        Ok(Self {
            log: logs.join(format!("{name}.log")),
            name,
            program: program.to_owned(),
            arguments: Vec::new(),
            environment: Vec::new(),
            metrics_port: Port::reserve()?,
            http: None,
            ports: Vec::new(),
            proxies: Vec::new(),
            watchdog: None,
            state: Arc::default(),
        })
    }

    pub(super) fn flag(&mut self, name: &str, value: impl Into<OsString>) {
        self.arguments.extend([name.into(), value.into()]);
    }

    pub(super) fn cap_memory(&mut self, mebibytes: u64) {
        let watchdog = Arc::new(Watchdog::new(mebibytes));
        let (looker, state, log) = (watchdog.clone(), self.state.clone(), self.log.clone());
        let ticker = Ticker::start(move || {
            if let State { process: Some(process), command: Some(command), .. } = &mut *lock(&state) {
                looker.check(process, || Process::spawn(command, &log));
            }
        });
        self.watchdog = Some((watchdog, ticker));
    }

    /// Its peak memory, and how often it was killed for that or has crashed.
    ///
    /// # Panics
    ///
    /// If the stack has no `memory_cap`.
    pub fn record(&self) -> Record {
        self.watchdog.as_ref().expect("the stack has a memory cap").0.record()
    }

    /// Adds or changes a flag that has a value, from the next [`Self::restart`].
    pub fn set_flag(&mut self, name: &str, value: &str) {
        match self.arguments.iter().position(|argument| argument == name) {
            Some(index) => self.arguments[index + 1] = value.into(),
            None => self.flag(name, value),
        }
    }

    /// The same for an environment variable.
    pub fn set_env(&mut self, name: &str, value: &str) {
        self.environment.push((name.into(), value.into()));
    }

    /// Such as `worker-0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The output of all its processes so far.
    pub fn log(&self) -> &Path {
        &self.log
    }

    pub fn metrics_address(&self) -> SocketAddr {
        self.metrics_port.address()
    }

    /// A coordinator's REST API.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http
    }

    pub fn process_id(&self) -> Option<u32> {
        lock(&self.state).process.as_ref().map(Process::id)
    }

    /// Whether it has neither been ended nor paused.
    pub fn is_up(&self) -> bool {
        let state = lock(&self.state);
        state.process.is_some() && !state.paused
    }

    /// How it ended, if it did so without being asked, and no watchdog will start it again.
    pub fn crash(&self) -> Option<ExitStatus> {
        if self.watchdog.is_some() {
            return None;
        }
        lock(&self.state).process.as_mut()?.exit_status()
    }

    /// `kill -9`.
    pub fn kill(&self) {
        drop(self.take_process());
    }

    /// SIGTERM, and waits for the end.
    pub fn terminate(&self) -> Result<ExitStatus> {
        let mut process = self.take_process().with_context(|| format!("{} is not running", self.name))?;
        process.signal(Signal::SIGTERM);
        process.signal(Signal::SIGCONT);
        process::until_ok(|| process.exit_status().with_context(|| format!("{} ignores SIGTERM", self.name)))
    }

    /// SIGSTOP.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    /// SIGCONT.
    pub fn resume(&self) {
        self.set_paused(false);
    }

    /// Kills it if it runs, and starts it with the same flags. Returns once `/healthz` answers.
    pub fn restart(&self) -> Result<()> {
        self.kill();
        let mut command = Command::new(&self.program);
        super::clients::clear_settings(&mut command);
        command.args(&self.arguments).envs(self.environment.iter().cloned());
        let mut process = Process::spawn(&mut command, &self.log)?;
        let healthy = process.wait_until_ready(|| self.get("/healthz").map(drop));
        healthy.with_context(|| format!("starting {}", self.name))?;
        let mut state = lock(&self.state);
        (state.process, state.command) = (Some(process), Some(command));
        Ok(())
    }

    pub fn set_link(&self, link: Link, condition: Condition) -> Result<()> {
        let proxy = self.proxies.iter().find(|(candidate, _)| *candidate == link);
        proxy
            .with_context(|| format!("{} has no proxy on its link to {link:?}", self.name))?
            .1
            .set(condition);
        Ok(())
    }

    pub fn is_ready(&self) -> bool {
        self.get("/readyz").is_ok()
    }

    pub fn leads(&self) -> bool {
        self.metrics().is_ok_and(|metrics| metrics.sum("tiphys_leader", &[]) == Some(1.0))
    }

    pub fn metrics(&self) -> Result<Metrics> {
        Ok(Metrics { text: self.get("/metrics")? })
    }

    /// A worker's `tiphys_pods_started_total`, summed over its processes. Each ended one counts up to the
    /// moment before its signal.
    pub fn pods_started(&self) -> u64 {
        let asked = if self.is_up() { self.process_id() } else { None };
        let scraped = asked.and_then(|_| self.metrics().ok()?.sum("tiphys_pods_started_total", &[]));
        let mut state = lock(&self.state);
        if let Some(count) = scraped
            && state.process.as_ref().map(Process::id) == asked
        {
            state.pods_started = count as u64;
        }
        state.pods_started_before + state.pods_started
    }

    /// The body of a successful reply from its `--metrics` address.
    pub fn get(&self, path: &str) -> Result<String> {
        static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
            let plain = reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0);
            plain.timeout(Duration::from_secs(30)).build().expect("a client without TLS roots can be built")
        });
        let url = format!("http://{}{path}", self.metrics_address());
        block_on(async {
            let reply = CLIENT.get(&url).send().await?;
            let (status, body) = (reply.status(), reply.text().await?);
            ensure!(status.is_success(), "{} answered {path} with {status}: {body}", self.name);
            Ok(body)
        })
    }

    fn take_process(&self) -> Option<Process> {
        let total = self.pods_started();
        let mut state = lock(&self.state);
        std::mem::replace(&mut *state, State { pods_started_before: total, ..State::default() }).process
    }

    fn set_paused(&self, paused: bool) {
        let mut state = lock(&self.state);
        if let Some(process) = &mut state.process {
            process.signal(if paused { Signal::SIGSTOP } else { Signal::SIGCONT });
            state.paused = paused;
        }
    }
}
