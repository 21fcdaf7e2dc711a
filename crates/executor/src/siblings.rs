//! How the members of a containerSet learn of each other's ends, through the shared directory.
//!
//! A member holds a lock on its file while it lives, and writes its exit code there. The kernel drops
//! the lock however it dies, so one that is OOM-killed leaves nobody waiting.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tiphys_model::names;

const POLL: Duration = Duration::from_millis(100);

pub struct Presence(File);

impl Presence {
    pub fn announce(dir: &Path, container: &str) -> Result<Self> {
        // Locked before it has its name, so that nobody sees it unlocked and takes it for dead.
        let draft = dir.join(format!("{container}.starting"));
        let file = File::create(&draft).with_context(|| format!("making {}", draft.display()))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.lock()?;
        fs::rename(draft, path(dir, container))?;
        Ok(Self(file))
    }

    pub fn end(mut self, code: u8) -> Result<()> {
        write!(self.0, "{code}").context("recording the exit code")
    }
}

/// Waits for a member's command to end. `None` if it ended without an exit code.
pub async fn exit_code(dir: &Path, container: &str) -> Option<u8> {
    let path = path(dir, container);
    while !File::open(&path).is_ok_and(|file| file.try_lock_shared().is_ok()) {
        tokio::time::sleep(POLL).await;
    }
    fs::read_to_string(path).ok()?.parse().ok()
}

fn path(dir: &Path, container: &str) -> PathBuf {
    dir.join(names::exit_file(container))
}
