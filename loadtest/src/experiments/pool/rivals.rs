//! Others that run `/bin/true` many times. Each returns its seconds.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use crate::process::{Process, Scratch};
use crate::tools;

/// A large environment would slow every process down.
fn bare(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("PATH", "/usr/bin:/bin");
    command
}

fn time(command: &mut Command) -> Result<f64> {
    let began = Instant::now();
    tools::output(command).map(|_| began.elapsed().as_secs_f64())
}

pub fn xargs(items: usize, at_once: usize) -> Result<f64> {
    time(bare("sh").args(["-c", &format!("seq {items} | xargs -n 1 -P {at_once} /bin/true")]))
}

/// Of 2 to 32 tasks at once, it is quickest from here on, on two cores.
const HYPERQUEUE_TASKS: usize = 16;

/// One array job, with the journal on, and with no output kept, which is its quickest way.
pub fn hyperqueue(program: &Path, items: usize) -> Result<f64> {
    let (program, scratch) = (std::path::absolute(program)?, Scratch::on_disk("hq")?);
    let hq = |words: &str| {
        let mut command = bare(&program);
        command.current_dir(scratch.path()).args(["--server-dir", "server"]).args(words.split(' '));
        command
    };
    let log = scratch.path().join("log");
    let mut server = Process::spawn(&mut hq("server start --host 127.0.0.1 --journal journal"), &log)?;
    server.wait_until_ready(|| tools::output(&mut hq("server info")).map(drop))?;
    let start = format!("worker start --cpus {HYPERQUEUE_TASKS} --overview-interval 0s");
    let _worker = Process::spawn(&mut hq(&start), &log)?;
    tools::output(&mut hq("worker wait 1"))?;
    time(&mut hq(&format!("submit --array 1-{items} --stdout none --stderr none --wait /bin/true")))
}
