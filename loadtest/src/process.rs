//! Child processes and temporary folders that do not outlive this process, however it ends.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tempfile::TempDir;

/// How long a server may take to start. Tests must pass on a machine that is busy compiling.
pub const START_TIMEOUT: Duration = Duration::from_secs(300);

/// A shell that runs a script once this process is gone, which it learns from a pipe that closes.
///
/// Destructors do not run for statics or after SIGKILL, and the kernel's parent-death signal follows
/// the spawning thread, which in a test binary ends with its test.
#[derive(Debug)]
struct LastWill(Child);

impl LastWill {
    fn new(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        let shell = Command::new("/bin/sh")
            .args(["-c", &format!("read -r _; {script}"), "last-will"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of the Ctrl-C that ends this process.
            .process_group(0)
            .spawn()
            .context("starting /bin/sh")?;
        Ok(Self(shell))
    }
}

impl Drop for LastWill {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A temporary folder.
#[derive(Debug)]
pub struct Scratch {
    dir: TempDir,
    _will: LastWill,
}

impl Scratch {
    pub fn on_disk(name: &str) -> Result<Self> {
        Self::under(&std::env::temp_dir(), name)
    }

    /// On a tmpfs if there is one with room. A container's default of 64 MiB is too small for etcd.
    pub fn in_memory(name: &str) -> Result<Self> {
        let shm = Path::new("/dev/shm");
        let roomy = nix::sys::statvfs::statvfs(shm)
            .is_ok_and(|it| u128::from(it.blocks_available()) * u128::from(it.fragment_size()) >= 2 << 30);
        if roomy { Self::under(shm, name).or_else(|_| Self::on_disk(name)) } else { Self::on_disk(name) }
    }

    fn under(parent: &Path, name: &str) -> Result<Self> {
        let dir = TempDir::with_prefix_in(format!("tiphys-{name}."), parent)
            .with_context(|| format!("making a folder in {}", parent.display()))?;
        // The pause lets the servers that write there end first.
        let _will = LastWill::new(r#"sleep 2; rm -rf -- "$1""#, dir.path())?;
        Ok(Self { dir, _will })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }
}

/// A server whose output goes to a log file.
#[derive(Debug)]
pub struct Process {
    child: Child,
    log: PathBuf,
    fatal: Signal,
    /// `None` once the child is reaped, since its id may then be given to another process.
    will: Option<LastWill>,
}

impl Process {
    /// Starts `command`, appending its output to `log`. It gets SIGKILL when dropped.
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        Self::spawn_ended_by(command, log, Signal::SIGKILL)
    }

    /// For a server that has to end children of its own, and does so at once on `fatal`.
    pub fn spawn_ended_by(command: &mut Command, log: &Path, fatal: Signal) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log);
        let file = file.with_context(|| format!("opening {}", log.display()))?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let child =
            command.spawn().with_context(|| format!("starting {}", command.get_program().display()))?;
        let mut process = Self { child, log: log.to_owned(), fatal, will: None };
        let script = format!(r#"kill -{} "$1"; kill -CONT "$1""#, fatal as i32);
        process.will = Some(LastWill::new(&script, process.id().to_string())?);
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// `None` while it runs or is paused.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok().flatten()?;
        self.will = None;
        Some(status)
    }

    /// Does nothing if it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            send(self.id(), signal);
        }
    }

    /// `kill -9`, and waits for the end.
    pub fn kill(&mut self) {
        self.end(Signal::SIGKILL);
    }

    fn end(&mut self, signal: Signal) {
        self.signal(signal);
        self.signal(Signal::SIGCONT);
        let _ = self.child.wait();
        self.will = None;
    }

    /// Polls `ready` until it succeeds. Fails with the end of the log if the process ends first.
    pub fn wait_until_ready(&mut self, mut ready: impl FnMut() -> Result<()>) -> Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        while let Err(error) = ready() {
            if let Some(status) = self.exit_status() {
                bail!("it ended ({status}):\n{}", tail(&self.log, 20));
            }
            if Instant::now() > deadline {
                bail!("not ready after {START_TIMEOUT:?}: {error:#}\n{}", tail(&self.log, 20));
            }
            sleep(Duration::from_millis(100));
        }
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end(self.fatal);
    }
}

/// Repeats `attempt` until it succeeds, for as long as a server may take to start.
pub fn until_ok<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + START_TIMEOUT;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(100)),
            last => return last,
        }
    }
}

/// Asks until there is an answer, to within a twentieth of the time that it takes. An error counts as "not
/// yet", since the server may be starting.
pub fn poll<T>(what: &str, limit: Duration, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        let last = match probe() {
            Ok(Some(answer)) => return Ok(answer),
            Ok(None) => String::new(),
            Err(error) => format!(": {error:#}"),
        };
        ensure!(began.elapsed() < limit, "waited {limit:?} until {what}{last}");
        sleep((began.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

pub(crate) fn send(id: u32, signal: Signal) {
    // The only failure is a process that has ended already.
    let _ = nix::sys::signal::kill(Pid::from_raw(id.cast_signed()), signal);
}

/// The children of a process. Empty where there is no `/proc`.
pub(crate) fn children(id: u32) -> Vec<u32> {
    let Ok(processes) = fs::read_dir("/proc") else { return Vec::new() };
    let parent = id.to_string();
    processes
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|&other| stat(other).is_some_and(|fields| fields.get(1) == Some(&parent)))
        .collect()
}

/// The fields of `/proc/ID/stat` after the command's name, which may itself hold spaces.
pub(crate) fn stat(id: u32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    Some(text.rsplit_once(')')?.1.split_whitespace().map(str::to_owned).collect())
}

/// A size in one of a process's files under `/proc`, such as `VmHWM:` in `status`.
pub(crate) fn kibibytes(id: u32, file: &str, key: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{id}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// The last lines of a log, however large it is.
pub fn tail(log: &Path, lines: usize) -> String {
    let read = || -> std::io::Result<Vec<u8>> {
        let mut file = File::open(log)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(64 << 10)))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    match read() {
        Ok(bytes) => {
            let text = String::from_utf8_lossy(&bytes);
            let all: Vec<_> = text.lines().collect();
            all[all.len().saturating_sub(lines)..].join("\n")
        }
        Err(error) => format!("cannot read {}: {error}", log.display()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_paused_child_is_killed_when_our_end_of_the_pipe_closes() {
        let scratch = Scratch::on_disk("process").unwrap();
        let mut process =
            Process::spawn(Command::new("sleep").arg("600"), &scratch.path().join("log")).unwrap();
        process.signal(Signal::SIGSTOP);
        // This is all that the kernel does for us when we are killed.
        process.will.as_mut().unwrap().0.stdin.take();
        let status = until_ok(|| process.exit_status().context("it still runs")).unwrap();
        assert_eq!(status.signal(), Some(Signal::SIGKILL as i32));
    }
}
