//! The coordinator's metrics. Only the leader reports on runs, so sums over replicas count each once.

pub(crate) mod background;
mod runs;
mod series;

pub use runs::render_large_runs;
pub(crate) use runs::*;
pub(crate) use series::{Labels, bounded, set};

pub fn register() {
    runs::describe();
    background::describe();
}
