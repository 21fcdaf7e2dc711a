//! The coordinator's metrics. Only the leader reports on runs, so sums over replicas count each once.

pub(crate) mod background;
mod passing;
mod runs;
mod series;

pub use passing::render_passing;
pub(crate) use passing::{cron_missed, show_large_runs, show_pods};
pub use runs::ARGO_TEMPLATE_RUNTIME;
pub(crate) use runs::*;
pub(crate) use series::{Labels, bounded, set};

pub fn register() {
    runs::describe();
    background::describe();
}
