//! The kubelet of one pod: a process that runs its containers and writes its status.
//!
//! It needs nothing but the state folder, so a pod outlives its worker and `tiphys run` itself. It
//! holds a lock for as long as it lives, and takes the pod by setting `nodeName`, which only one can.

mod container;
mod env;
mod paths;
mod probe;
mod reaper;
mod sandbox;
mod status;
mod volumes;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use tiphys_cluster::{Error, Kind, Preconditions, Result, found};
use tiphys_model::{Time, exec};

use self::container::Event;
use self::paths::Paths;
use self::status::{Role, Status};
use crate::files::{DEFAULT_GRACE_SECONDS, Key, trouble};
use crate::{Files, NODE_NAME, StateDir, pods, text};

/// The first argument with which the program must call [`main`], and the same for the executor.
pub const COMMAND: &str = "local-pod";
pub const EXECUTOR_COMMAND: &str = "executor";

/// How often the pod's file is looked at and its status written. A shorter pod is never seen Running.
const TICK: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// What the containers of a pod have in common.
struct Pod {
    state: StateDir,
    files: Files,
    key: Key,
    object: Value,
    scratch: PathBuf,
    /// Whether containers can have mounts of their own.
    sandboxed: bool,
    /// Why no container may start.
    refusal: Option<String>,
}

/// Takes the state folder and a pod's namespace, name and UID. With no arguments it only tells, by its
/// exit code, whether pods can have their own `/tmp`. Call it before any thread is started.
pub fn main(arguments: &[OsString]) -> ExitCode {
    crate::name_process();
    let succeeded = match arguments {
        [] => sandbox::gain_rights(),
        [state, namespace, name, uid] => {
            let key = Key::new(Kind::Pod, &namespace.to_string_lossy(), &name.to_string_lossy());
            key.and_then(|key| supervise(StateDir::new(state), key, &uid.to_string_lossy())).is_ok()
        }
        _ => false,
    };
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub(crate) fn is_alive(state: &StateDir, uid: &str) -> bool {
    File::open(state.scratch(uid)).is_ok_and(|folder| folder.try_lock_shared().is_err())
}

/// For a pod with no living supervisor: fails it if it was left running. False if it is yet to start.
/// Its processes are killed only if they are `recent`, since after a reboot their ids are someone else's.
pub(crate) fn fail_if_abandoned(state: &StateDir, key: &Key, uid: &str, recent: bool) -> Result<bool> {
    let files = Files::new(state);
    let ours = files.find(key)?.filter(|pod| pod["metadata"]["uid"] == uid);
    let Some(view) = ours.as_ref().map(pods::view).transpose()? else { return Ok(true) };
    if view.has_ended() || view.node_name.is_none() {
        return Ok(view.has_ended());
    }
    found(files.update(key, |pod| {
        key.check(pod, &Preconditions::uid(uid))?;
        let groups = status::mark_lost(&mut pod["status"]);
        if recent {
            for group in groups {
                reaper::signal_group(group, Signal::SIGKILL);
            }
        }
        Ok(())
    }))?;
    // Only space is lost if this fails.
    let _ = fs::remove_dir_all(state.scratch(uid));
    Ok(true)
}

fn supervise(state: StateDir, key: Key, uid: &str) -> Result<()> {
    let (files, scratch) = (Files::new(&state), state.scratch(uid));
    let lock = fs::create_dir_all(&scratch).and_then(|()| File::open(&scratch));
    let lock = lock.and_then(|lock| lock.lock().map(|()| lock)).map_err(|cause| trouble(&scratch, cause))?;
    let sandboxed = sandbox::gain_rights();
    let result = match await_paths(&state, &key, uid, sandboxed)
        .and_then(|paths| Ok((paths, take(&files, &key, uid)?)))
    {
        Ok((mut paths, object)) => {
            reaper::adopt_orphans();
            let refusal = paths.clear(state.path()).err();
            let pod = Pod { state, files, key, object, scratch: scratch.clone(), sandboxed, refusal };
            Supervisor::new(pod).run(paths);
            Ok(())
        }
        Err(Error::Conflict(_) | Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    };
    // The containers' mounts were never visible to this thread, so this reaches nothing behind them.
    let _ = fs::remove_dir_all(&scratch);
    drop(lock);
    result
}

/// The pod has no node meanwhile, so the wait counts against no deadline, and a delete ends it.
fn await_paths(state: &StateDir, key: &Key, uid: &str, sandboxed: bool) -> Result<Paths> {
    let files = Files::new(state);
    let read = || {
        let pod = files.find(key)?.ok_or_else(|| Error::NotFound("the pod is gone".into()))?;
        check_free(&pod, key, uid).map(|()| pod)
    };
    let parcel = state.logs(&key.namespace, &key.name).join(exec::TASK_FILE);
    let pod = read()?;
    let mut paths = Paths::of(&pod, &container::task(&pod, &parcel), sandboxed);
    while !paths.try_hold().map_err(|cause| Error::Unavailable(cause.to_string()))? {
        std::thread::sleep(TICK);
        read()?;
    }
    Ok(paths)
}

fn check_free(pod: &Value, key: &Key, uid: &str) -> Result<()> {
    key.check(pod, &Preconditions::uid(uid))?;
    if pod["spec"]["nodeName"].is_string() || pod["metadata"]["deletionTimestamp"].is_string() {
        return Err(Error::Conflict("the pod is taken or deleted".into()));
    }
    Ok(())
}

fn take(files: &Files, key: &Key, uid: &str) -> Result<Value> {
    files.update(key, |pod| {
        check_free(pod, key, uid)?;
        pod["spec"]["nodeName"] = NODE_NAME.into();
        pod["status"] = Status::new(pod, Time::now()).to_json();
        Ok(())
    })
}

struct Supervisor {
    pod: Arc<Pod>,
    status: Status,
    published: Value,
    sender: Sender<(usize, Event)>,
    events: Receiver<(usize, Event)>,
    began: Instant,
    /// `activeDeadlineSeconds`, which a patch may cut.
    deadline: Option<u64>,
    next_tick: Instant,
    /// Set once the containers have been told to stop: when they will be killed.
    kill_at: Option<Instant>,
}

impl Supervisor {
    fn new(pod: Pod) -> Self {
        let (sender, events) = mpsc::channel();
        Self {
            status: Status::new(&pod.object, Time::now()),
            published: pod.object["status"].clone(),
            deadline: None,
            pod: Arc::new(pod),
            sender,
            events,
            began: Instant::now(),
            next_tick: Instant::now() + TICK,
            kill_at: None,
        }
    }

    fn run(mut self, paths: Paths) {
        // Where the worker left a task that was too large for the pod.
        let task = self.pod.logs().join(exec::TASK_FILE);
        if task.exists() && fs::create_dir_all(self.pod.shared()).is_ok() {
            // Failing this, the executor asks the API for it.
            let _ = fs::rename(task, self.pod.shared().join(exec::TASK_FILE));
        }
        self.run_containers();
        self.stop(self.own_grace());
        self.wait_until(|status| status.containers.iter().all(|container| !container.is_live()));
        reaper::kill_orphans();
        drop(paths);
        self.status.ended = true;
        // A result must not be lost to a disk that is full for a while.
        while self.publish().is_err_and(|error| error.is_transient()) && self.pod.scratch.exists() {
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Returns when only sidecars are left, or when the pod is to stop.
    fn run_containers(&mut self) {
        for index in 0..self.status.containers.len() {
            if self.kill_at.is_some() {
                return;
            }
            let role = self.status.containers[index].role;
            self.status.containers[index].launched = true;
            container::launch(Arc::clone(&self.pod), index, self.sender.clone());
            match role {
                Role::Init => self.wait_until(|status| !status.containers[index].is_live()),
                Role::Sidecar => self.wait_until(|status| {
                    status.containers[index].started || !status.containers[index].is_live()
                }),
                Role::Main => {}
            }
            let container = &self.status.containers[index];
            if role != Role::Main && container.has_failed() && !(role == Role::Sidecar && container.started) {
                return;
            }
        }
        self.wait_until(|status| !status.containers.iter().any(|c| c.role == Role::Main && c.is_live()));
    }

    fn wait_until(&mut self, done: impl Fn(&Status) -> bool) {
        while !done(&self.status) {
            let patience = self.next_tick.saturating_duration_since(Instant::now());
            let Ok((index, event)) = self.events.recv_timeout(patience) else {
                self.tick();
                continue;
            };
            if let (Event::Running(group), Some(_)) = (&event, self.kill_at) {
                reaper::signal_group(*group, Signal::SIGTERM);
            }
            self.status.containers[index].record(event, Time::now());
        }
    }

    fn tick(&mut self) {
        self.next_tick = Instant::now() + TICK;
        match self.pod.files.find(&self.pod.key) {
            Ok(Some(pod)) if pod["metadata"]["uid"] == self.pod.object["metadata"]["uid"] => {
                self.deadline = pod["spec"]["activeDeadlineSeconds"].as_u64();
                if let Some(grace) = pod["metadata"]["deletionGracePeriodSeconds"].as_u64() {
                    self.stop(grace);
                }
            }
            Ok(_) => self.stop(0),
            Err(_) => {}
        }
        if self.kill_at.is_none()
            && self.deadline.is_some_and(|seconds| self.began.elapsed().as_secs() >= seconds)
        {
            self.status.timed_out = true;
            self.stop(self.own_grace());
        }
        if self.kill_at.is_some_and(|at| at <= Instant::now()) {
            self.signal(Signal::SIGKILL);
        }
        // The next tick tries again.
        let _ = self.publish();
    }

    fn own_grace(&self) -> u64 {
        self.pod.object["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(DEFAULT_GRACE_SECONDS)
    }

    /// A later call can only shorten the grace period.
    fn stop(&mut self, grace_seconds: u64) {
        if self.kill_at.is_none() {
            self.signal(Signal::SIGTERM);
        }
        let at = Instant::now() + Duration::from_secs(grace_seconds.min(u32::MAX.into()));
        self.kill_at = Some(self.kill_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn signal(&self, signal: Signal) {
        for group in self.status.containers.iter().filter_map(status::Container::group) {
            reaper::signal_group(group, signal);
        }
    }

    fn publish(&mut self) -> Result<()> {
        let status = self.status.to_json();
        if status == self.published || !self.pod.scratch.exists() {
            return Ok(());
        }
        let only_if = Preconditions::uid(text(&self.pod.object["metadata"]["uid"]));
        self.pod.files.update(&self.pod.key, |pod| {
            self.pod.key.check(pod, &only_if)?;
            pod["status"] = status.clone();
            Ok(())
        })?;
        self.published = status;
        Ok(())
    }
}

impl Pod {
    fn logs(&self) -> PathBuf {
        self.state.logs(&self.key.namespace, &self.key.name)
    }

    /// The executor's folder.
    fn shared(&self) -> PathBuf {
        self.scratch.join(container::SHARED)
    }

    /// A ConfigMap's or a Secret's data, decoded. `None` if the object does not exist.
    fn data(&self, kind: Kind, name: &str) -> Result<Option<env::Data>, String> {
        let found = Key::new(kind, &self.key.namespace, name).and_then(|key| self.files.find(&key));
        found.map_err(|error| error.to_string())?.map(|object| env::data(kind, &object)).transpose()
    }
}
