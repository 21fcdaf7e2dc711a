//! An item's input and output paths. It has them to itself, and leaves them as it found them, so that no
//! item's file can pass for another's.

use std::cell::RefCell;
use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tiphys_model::exec::Task;
use tokio::sync::Notify;
use walkdir::WalkDir;

pub struct Paths<'a> {
    /// The folders that outlive a pod.
    lasting: &'a [String],
    taken: RefCell<Vec<PathBuf>>,
    freed: Notify,
}

/// Frees its paths when it is dropped.
pub struct Lease<'a> {
    of: &'a Paths<'a>,
    found: Vec<(PathBuf, Found)>,
}

#[derive(PartialEq)]
enum Found {
    Nothing,
    EmptyFolder,
    /// The image's files, or an init container's, which cannot be put back. A digest of their attributes.
    Files(u64),
}

impl<'a> Paths<'a> {
    pub fn new(lasting: &'a [String]) -> Self {
        Self { lasting, taken: RefCell::default(), freed: Notify::new() }
    }

    /// Waits until no other item uses the task's paths.
    pub async fn lease(&'a self, task: &Task) -> Result<Lease<'a>> {
        let wanted = self.own(task.input_paths().chain(task.output_paths()));
        let overlaps =
            |taken: &PathBuf| wanted.iter().any(|path| path.starts_with(taken) || taken.starts_with(path));
        while self.taken.borrow().iter().any(overlaps) {
            self.freed.notified().await;
        }
        for input in self.own(task.input_paths()) {
            let path = input.display();
            ensure!(
                !matches!(look(&input), Found::Files(_)),
                "{path} exists in the pool's pod, and an item's input cannot be mounted over it: choose another path"
            );
        }
        self.taken.borrow_mut().extend(wanted.iter().cloned());
        Ok(Lease { of: self, found: wanted.into_iter().map(|path| (path.clone(), look(&path))).collect() })
    }

    fn own<'p>(&self, paths: impl Iterator<Item = &'p str>) -> Vec<PathBuf> {
        let paths = paths.filter_map(|path| std::path::absolute(path).ok());
        paths.filter(|path| !self.lasting.iter().any(|folder| path.starts_with(folder))).collect()
    }
}

impl Lease<'_> {
    /// An error means that the next item would find something of this one's.
    pub fn restore(self) -> Result<()> {
        for (path, found) in &self.found {
            match found {
                Found::Nothing => remove(path).with_context(|| format!("removing {}", path.display()))?,
                Found::EmptyFolder => empty(path)?,
                Found::Files(_) => {}
            }
        }
        for (path, found) in self.found.iter().filter(|(_, found)| matches!(found, Found::Files(_))) {
            ensure!(
                look(path) == *found,
                "an item has changed {}, which the pod had before it",
                path.display()
            );
        }
        Ok(())
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.of.taken.borrow_mut().retain(|taken| self.found.iter().all(|(path, _)| path != taken));
        self.of.freed.notify_waiters();
    }
}

fn look(path: &Path) -> Found {
    if path.symlink_metadata().is_err() {
        return Found::Nothing;
    }
    if fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none()) {
        return Found::EmptyFolder;
    }
    let mut digest = DefaultHasher::new();
    // What a link points at is what would be read.
    let files =
        WalkDir::new(path).sort_by_file_name().into_iter().filter_map(|entry| entry.ok()?.metadata().ok());
    for file in files.chain(path.metadata()) {
        (file.ino(), file.size(), file.ctime(), file.ctime_nsec()).hash(&mut digest);
    }
    Found::Files(digest.finish())
}

/// Leaves an empty folder.
pub fn empty(folder: &Path) -> Result<()> {
    let emptied = match fs::read_dir(folder) {
        Ok(mut entries) => entries.try_for_each(|entry| remove(&entry?.path())),
        Err(_) => remove(folder).and_then(|()| fs::create_dir_all(folder)),
    };
    emptied.with_context(|| format!("emptying {}", folder.display()))
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(_) => Ok(()),
        Ok(file) if !file.is_dir() => fs::remove_file(path),
        // Some tools make their folders read-only.
        Ok(_) => fs::remove_dir_all(path).or_else(|_| {
            for folder in WalkDir::new(path).into_iter().flatten().filter(|entry| entry.file_type().is_dir())
            {
                _ = fs::set_permissions(folder.path(), Permissions::from_mode(0o700));
            }
            fs::remove_dir_all(path)
        }),
    }
}
