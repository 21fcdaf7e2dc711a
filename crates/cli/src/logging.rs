//! Structured logs, on standard error.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    /// One object a line
    Json,
}

/// `filter` is a level, or a list such as `warn,tiphys_worker=debug`.
pub fn start(filter: &str, format: Format) {
    // That crate logs an ERROR for each request that does not get through. We count those, and report the
    // outage once.
    let quiet = if filter.contains("kube_client") { "" } else { "kube_client=off," };
    let filter = EnvFilter::new(format!("{quiet}{filter}"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr);
    let logs = logs.log_internal_errors(false);
    match format {
        Format::Text => {
            logs.with_ansi(stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init()
        }
        Format::Json => logs.json().flatten_event(true).init(),
    }
}

/// For a flag. A lone word that is no level would be read as a module's name, and silence everything.
pub fn filter(text: &str) -> Result<String, String> {
    for directive in text.split(',') {
        let level = directive.rsplit('=').next().unwrap_or_default();
        if level.parse::<tracing::level_filters::LevelFilter>().is_err() {
            return Err(format!("{level:?} is not one of off, error, warn, info, debug and trace"));
        }
    }
    EnvFilter::try_new(text).map(|_| text.to_owned()).map_err(|error| error.to_string())
}
