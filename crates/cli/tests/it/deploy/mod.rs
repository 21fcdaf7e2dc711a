//! What is in `deploy/`, and the reference page. `node::deploy` runs the manifests as real pods.

mod manifests;
mod monitoring;
mod reference;

use anyhow::{Context, Result};
use tiphys_loadtest::tools::repository;

/// A file of the checkout.
fn read(path: &str) -> Result<String> {
    std::fs::read_to_string(repository().join(path)).with_context(|| format!("reading {path}"))
}
