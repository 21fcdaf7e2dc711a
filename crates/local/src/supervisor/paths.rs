//! The paths that a pod uses on the machine's own folders, where another pod would meet its files.
//!
//! Pods whose paths collide run in turn, and none is left its predecessor's inputs or outputs. Without a
//! mount namespace that is all of `/tmp`. With one it is only the outputs in other folders that exist.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tiphys_model::exec::{self, Task};
use tiphys_model::labels;

use crate::{list, text};

const TMP: &str = "/tmp";

/// Dropping it puts the paths back as they were, and lets the next pod have them.
#[derive(Default)]
pub struct Paths {
    uid: String,
    /// Of inputs and outputs. None lies inside another.
    declared: Vec<PathBuf>,
    /// Pods collide if they have one of these in common.
    areas: BTreeSet<PathBuf>,
    /// An abstract socket is a lock that all runs on the machine see, and that dies with its holder.
    held: Vec<UnixListener>,
    /// The paths that were free when the pod began, and where what had been there was moved.
    cleared: Vec<(PathBuf, Option<PathBuf>)>,
}

impl Paths {
    pub fn of(pod: &Value, task: &Task, sandboxed: bool) -> Self {
        // A daemon ends only after the steps that use it, so they must not wait for it.
        if pod["metadata"]["annotations"][labels::DAEMON] == "true" {
            return Self::default();
        }
        let containers =
            || ["containers", "initContainers"].into_iter().flat_map(|field| list(&pod["spec"][field]));
        let mounts =
            || containers().flat_map(|each| list(&each["volumeMounts"])).map(|it| text(&it["mountPath"]));
        let is_private = |path: &Path| {
            let top: PathBuf = path.components().take(2).collect();
            top == Path::new(TMP) || !top.exists() || mounts().any(|mount| path.starts_with(mount))
        };
        // Where this is not set, or does not exist, the working directory is the pod's own.
        let working =
            containers().next().map(|main| Path::new(text(&main["workingDir"]))).filter(|it| it.is_dir());

        let inputs = if sandboxed { Vec::new() } else { task.input_paths().collect() };
        let paths = inputs.into_iter().chain(task.output_paths());
        let paths =
            paths.map(|path| working.unwrap_or(Path::new("")).join(path).components().collect::<PathBuf>());
        let paths: BTreeSet<_> =
            paths.filter(|path| path.is_absolute() && !(sandboxed && is_private(path))).collect();
        let mut declared = Vec::from_iter(paths);
        declared.dedup_by(|inner, outer| inner.starts_with(outer));

        // Steps also keep files in `/tmp` that they declare nowhere.
        let words = containers().flat_map(|each| {
            let variables =
                list(&each["env"]).iter().filter(|it| it["name"] != exec::TASK_VAR).map(|it| &it["value"]);
            list(&each["command"]).iter().chain(list(&each["args"])).chain(variables)
        });
        let mut mentioned = Vec::new();
        if !sandboxed {
            mentioned.extend(words.map(text).chain(task.script.as_deref()).flat_map(mentions_of_tmp));
        }
        let areas = declared.iter().map(PathBuf::as_path).chain(mentioned).map(area).collect();
        Self {
            uid: text(&pod["metadata"]["uid"]).into(),
            declared,
            areas,
            held: Vec::new(),
            cleared: Vec::new(),
        }
    }

    /// Takes all or none, so that no two pods wait for each other.
    pub fn try_hold(&mut self) -> io::Result<bool> {
        let hold = |area: &PathBuf| {
            let name =
                format!("tiphys-path-{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(area));
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
        };
        match self.areas.iter().map(hold).collect() {
            Ok(held) => self.held = held,
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => return Ok(false),
            Err(cause) => return Err(cause),
        }
        Ok(true)
    }

    /// Moves aside what the machine has at the declared paths in `/tmp`, since a pod's own would be empty.
    /// Elsewhere the machine's files stand for the image's.
    pub fn clear(&mut self, state: &Path) -> Result<(), String> {
        for path in &self.declared {
            let refusal = |cause: &dyn std::fmt::Display| {
                format!(
                    "this kernel allows no mount namespace, and {} cannot be the step's own: {cause}",
                    path.display()
                )
            };
            if path.symlink_metadata().is_err() {
                self.cleared.push((path.clone(), None));
            } else if path.starts_with(TMP) {
                if path == Path::new(TMP) || state.starts_with(path) {
                    return Err(refusal(&"others' files are in it"));
                }
                let aside = path.with_added_extension(format!("tiphys-{}", self.uid));
                fs::rename(path, &aside).map_err(|cause| refusal(&cause))?;
                self.cleared.push((path.clone(), Some(aside)));
            }
        }
        Ok(())
    }
}

impl Drop for Paths {
    fn drop(&mut self) {
        for (path, aside) in &self.cleared {
            // The step may have left nothing there.
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            if let Some(aside) = aside {
                let _ = fs::rename(aside, path);
            }
        }
    }
}

/// The entry of `/tmp`, or else of the root, that a path is in.
fn area(path: &Path) -> PathBuf {
    path.components().take(if path.starts_with(TMP) { 3 } else { 2 }).collect()
}

/// Each as far as it is written out: `/tmp/part-$i` gives `/tmp/part-`.
fn mentions_of_tmp(words: &str) -> impl Iterator<Item = &Path> {
    let tokens = words.split(|c: char| !(c.is_alphanumeric() || "/._-".contains(c)));
    tokens.map(Path::new).filter(|path| path.starts_with(TMP))
}
