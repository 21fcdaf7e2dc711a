//! Makes sure that nothing of a pod runs on after it.

use std::fs;

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

/// A process that leaves its container's group and loses its parent becomes our child.
pub fn adopt_orphans() {
    // Without it such a process runs on, and no more is lost.
    let _ = nix::sys::prctl::set_child_subreaper(true);
}

pub fn signal_group(group: u32, signal: Signal) {
    // To `killpg`, 0 and 1 mean our own group and every process.
    if let Ok(group @ 2..) = i32::try_from(group) {
        // It fails only if the group has gone.
        let _ = killpg(Pid::from_raw(group), signal);
    }
}

/// Call it once the containers have been waited for. Each death may bring us more orphans.
pub fn kill_orphans() {
    loop {
        let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let lists: String =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
        let children = lists.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw);
        let killed: Vec<_> = children.filter(|child| kill(*child, Signal::SIGKILL).is_ok()).collect();
        if killed.into_iter().filter(|child| waitpid(*child, None).is_ok()).count() == 0 {
            return;
        }
    }
}
