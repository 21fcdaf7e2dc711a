//! What the executor's own HTTP requests share.

use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::Response;
pub use tiphys_artifacts::net::{client, escape, is_passing, is_passing_status, root_cause};

/// A URL may hold a credential, so it stays out of messages.
pub fn redact(error: reqwest::Error) -> anyhow::Error {
    let host = error.url().and_then(|url| url.host_str()).map(str::to_owned);
    let error = anyhow::Error::from(error.without_url());
    match host {
        Some(host) => error.context(host),
        None => error,
    }
}

pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(redact)? {
        ensure!(
            body.len() + chunk.len() <= limit,
            "the response is larger than the limit of {} MiB",
            limit >> 20
        );
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Pauses that double from a fifth of a second to ten.
pub fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_millis(200)), |last| {
        Some((*last * 2).min(Duration::from_secs(10)))
    })
}
