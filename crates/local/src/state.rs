//! Where everything lies in the folder of one `tiphys run`.

use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

impl StateDir {
    /// The path must be absolute, since pods run elsewhere.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("tiphys.db")
    }

    pub fn artifacts(&self) -> PathBuf {
        self.0.join("artifacts")
    }

    pub(crate) fn objects(&self) -> PathBuf {
        self.0.join("objects")
    }

    pub(crate) fn simulated(&self) -> PathBuf {
        self.0.join("simulated")
    }

    pub(crate) fn claim(&self, namespace: &str, name: &str) -> PathBuf {
        self.0.join("claims").join(namespace).join(name)
    }

    /// It outlasts the pod, whatever `podGC` says.
    pub(crate) fn logs(&self, namespace: &str, pod: &str) -> PathBuf {
        self.0.join("logs").join(namespace).join(pod)
    }

    /// What a pod has while it runs: its `/tmp`, its volumes and its executor's files.
    pub(crate) fn scratch(&self, uid: &str) -> PathBuf {
        self.0.join("scratch").join(uid)
    }
}
