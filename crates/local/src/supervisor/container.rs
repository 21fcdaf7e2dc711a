//! One container, as a process group that a thread of its own starts and waits for.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::thread;

use nix::sys::signal::Signal;
use serde_json::Value;
use tiphys_model::exec;
use tiphys_model::names;

use super::sandbox::{self, Layout};
use super::{EXECUTOR_COMMAND, Pod, env, probe, reaper, status, volumes};
use crate::{list, logs, text};

/// Folders in the pod's scratch folder.
pub const SHARED: &str = "executor";
const HOME: &str = "home";

pub enum Event {
    /// With its process group.
    Running(u32),
    Started,
    Ready,
    Exited(Exit),
}

pub struct Exit {
    pub code: i32,
    pub reason: &'static str,
    pub message: String,
}

impl Exit {
    /// A kubelet would wait for a missing Secret. Here nobody will bring one, so that fails too.
    fn start_error(message: String) -> Self {
        Self { code: 128, reason: "StartError", message }
    }
}

/// How to run a command in the container.
pub struct Setting {
    env: BTreeMap<String, String>,
    folder: PathBuf,
}

impl Setting {
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(&self.folder).stdin(Stdio::null());
        command
    }
}

pub fn launch(pod: Arc<Pod>, index: usize, events: Sender<(usize, Event)>) {
    // Sending fails only when the supervisor is ending.
    let tell = move |event| drop(events.send((index, event)));
    let on_failure = tell.clone();
    let thread = thread::Builder::new().spawn(move || {
        let spec = status::containers(&pod.object).nth(index).map_or(&Value::Null, |(_, spec)| spec);
        let exit = run(&pod, spec, &tell).unwrap_or_else(|cause| {
            // Its executor never ran, so those that depend on it would wait for ever.
            let _ = File::create_new(pod.shared().join(names::exit_file(text(&spec["name"]))));
            Exit::start_error(cause)
        });
        tell(Event::Exited(exit));
    });
    if let Err(cause) = thread {
        on_failure(Event::Exited(Exit::start_error(cause.to_string())));
    }
}

fn run(pod: &Pod, spec: &Value, tell: &(impl Fn(Event) + Sync)) -> Result<Exit, String> {
    pod.refusal.clone().map_or(Ok(()), Err)?;
    let name = text(&spec["name"]);
    let mut env = env::of_container(pod, spec)?;
    let words = list(&spec["command"]).iter().chain(list(&spec["args"]));
    let argv: Vec<_> = words.map(|word| env::expand(text(word), &env)).collect();
    let (Some((program, arguments)), [_, ..]) = (argv.split_first(), list(&spec["command"])) else {
        return Err(format!("container {name:?} needs a `command`, since its image is not pulled"));
    };
    let executor_arguments = exec::executor_args(&argv);

    let log_path = logs::file(&pod.logs(), name);
    let log =
        crate::files::making_folders(&log_path, || File::create(&log_path)).map_err(blame(&log_path))?;
    let (scratch, artifacts, folder) = prepare_folders(pod, spec, &env, executor_arguments.is_some())?;
    let message_file = scratch.join(format!("{name}.message"));

    let mut set = |name: &str, value: String| _ = env.entry(name.into()).or_insert(value);
    set("PATH", std::env::var("PATH").unwrap_or_else(|_| "/usr/local/bin:/usr/bin:/bin".into()));
    set("HOME", scratch.join(HOME).display().to_string());
    set("HOSTNAME", pod.key.name.clone());
    if !pod.sandboxed {
        set("TMPDIR", scratch.join("tmp").display().to_string());
    }
    if executor_arguments.is_some() {
        set(exec::DIR_VAR, scratch.join(SHARED).display().to_string());
        set(exec::TERMINATION_LOG_VAR, message_file.display().to_string());
        set(exec::ARTIFACT_DIR_VAR, artifacts.display().to_string());
        set(exec::MESSAGE_LIMIT_VAR, exec::MAX_PARCEL_BYTES.to_string());
    }

    let setting = Setting { env, folder };
    // This name still finds our program when its own path is hidden by the pod's `/tmp`.
    let mut command = setting.command(if executor_arguments.is_some() { "/proc/self/exe" } else { program });
    command.args(executor_arguments.map(|_| EXECUTOR_COMMAND)).args(arguments).process_group(0);
    command.stdout(log.try_clone().map_err(blame(&log_path))?).stderr(log);
    let mut child = command.spawn().map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => format!("{program:?} is not installed here, and the image is not pulled"),
        _ => format!("cannot run {program:?}: {cause}"),
    })?;
    let group = child.id();
    tell(Event::Running(group));

    let ended = AtomicBool::new(false);
    let status = thread::scope(|scope| {
        let probes = || {
            for (field, event) in [("startupProbe", Event::Started), ("readinessProbe", Event::Ready)] {
                if !probe::await_success(spec, &spec[field], &setting, &ended) {
                    return;
                }
                tell(event);
            }
        };
        if spec["startupProbe"].is_object() || spec["readinessProbe"].is_object() {
            scope.spawn(probes);
        } else {
            probes();
        }
        let status = child.wait();
        ended.store(true, Ordering::Relaxed);
        status
    });
    // In a container, too, nothing outlives the first process.
    reaper::signal_group(group, Signal::SIGKILL);
    let status = status.map_err(|cause| cause.to_string())?;
    let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default());
    let message = String::from_utf8_lossy(&fs::read(message_file).unwrap_or_default()).into_owned();
    Ok(Exit { code, reason: if code == 0 { "Completed" } else { "Error" }, message })
}

/// Makes the container's folders and, where it can, gives this thread the container's view of them.
/// Returns where the scratch folder, the artifacts and the working directory are in that view.
fn prepare_folders(
    pod: &Pod,
    spec: &Value,
    env: &BTreeMap<String, String>,
    has_executor: bool,
) -> Result<(PathBuf, PathBuf, PathBuf), String> {
    let artifacts = pod.state.artifacts();
    let executors = if has_executor { vec![pod.shared(), artifacts.clone()] } else { Vec::new() };
    for folder in [pod.scratch.join("tmp"), pod.scratch.join(HOME)].into_iter().chain(executors) {
        fs::create_dir_all(&folder).map_err(blame(&folder))?;
    }
    let working =
        spec["workingDir"].as_str().filter(|dir| !dir.is_empty()).map(|dir| Path::new("/").join(dir));
    if !pod.sandboxed {
        // The step would read and write the machine's folder of that name, and share it with all others.
        if let Some(mount) = list(&spec["volumeMounts"]).iter().find(volumes::is_users) {
            return Err(format!(
                "cannot mount the volume {}: this kernel allows no mount namespace",
                mount["name"]
            ));
        }
        let folder = working.filter(|folder| folder.is_dir()).unwrap_or_else(|| pod.scratch.join(HOME));
        return Ok((pod.scratch.clone(), artifacts, folder));
    }
    let layout = Layout {
        scratch: &pod.scratch,
        artifacts: has_executor.then_some(&artifacts),
        mounts: volumes::mounts(pod, spec, env)?,
        inputs: if has_executor { input_paths(pod) } else { Vec::new() },
        working: working.as_deref(),
    };
    sandbox::enter(&layout).map_err(|cause| format!("cannot set up the container's files: {cause}"))?;
    let scratch = PathBuf::from(sandbox::SCRATCH);
    let folder = working.unwrap_or_else(|| scratch.join(HOME));
    Ok((scratch, sandbox::ARTIFACTS.into(), folder))
}

/// The pod's task, which is in the file `parcel` if it was too large for the pod.
pub fn task(pod: &Value, parcel: &Path) -> exec::Task {
    let parcel = || serde_json::from_slice(&fs::read(parcel).ok()?).ok();
    exec::Task::of_pod(pod).or_else(parcel).unwrap_or_default()
}

/// Where the executor will put the input artifacts that are on no volume.
fn input_paths(pod: &Pod) -> Vec<PathBuf> {
    let mut task = task(&pod.object, &pod.shared().join(exec::TASK_FILE));
    task.inputs.retain(|input| !input.in_place);
    let paths = task.input_paths();
    paths.map(Path::new).filter(|path| path.is_absolute()).map(|path| path.components().collect()).collect()
}

pub fn blame(path: &Path) -> impl Fn(io::Error) -> String {
    move |cause| format!("{}: {cause}", path.display())
}
