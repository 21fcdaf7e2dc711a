//! How long the executor waits for a service that is down, and how it says so.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tiphys_artifacts::Patience;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::link::{self, Api};

/// For a step with no deadline. A mistyped host looks like an outage, so there must be an end.
const LIMIT: Duration = Duration::from_secs(30 * 60);
/// After SIGTERM the report must be written before the grace period ends.
pub const LIMIT_WHEN_TERMINATED: Duration = Duration::from_secs(5);
/// Each notice is a write to the API server, from what may be thousands of pods.
const FIRST_NOTICE: Duration = Duration::from_secs(2);
const NOTICE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Outages {
    has_deadline: bool,
    terminated: watch::Receiver<bool>,
    /// The step is lost by then, so its other transfers do not each wait as long again.
    has_given_up: AtomicBool,
    wait: watch::Sender<Option<String>>,
    /// Whether the pod shows a wait.
    is_shown: watch::Receiver<bool>,
}

impl Outages {
    pub fn new(has_deadline: bool, terminated: watch::Receiver<bool>, api: Option<Api>) -> Self {
        let ((wait, waits), (shown, is_shown)) = (watch::channel(None), watch::channel(false));
        tokio::spawn(tell(api, waits, shown));
        Self { has_deadline, terminated, has_given_up: AtomicBool::new(false), wait, is_shown }
    }

    /// Returns when the last notice has been withdrawn. The init container's would stay while `main` runs.
    pub async fn withdrawn(&self) {
        _ = self.is_shown.clone().wait_for(|shown| !shown).await;
    }
}

impl Patience for Outages {
    fn allows(&self, lasted: Duration) -> bool {
        let is_within = match *self.terminated.borrow() {
            true => lasted < LIMIT_WHEN_TERMINATED,
            false => self.has_deadline || lasted < LIMIT,
        };
        !self.has_given_up.fetch_or(!is_within, Ordering::Relaxed) && is_within
    }

    fn announce(&self, wait: Option<String>) {
        self.wait.send_replace(wait);
    }
}

async fn tell(api: Option<Api>, mut waits: watch::Receiver<Option<String>>, shown: watch::Sender<bool>) {
    let report = async |wait: &str| match &api {
        Some(api) => api.report_wait(wait).await,
        None => Ok(()),
    };
    while waits.wait_for(Option::is_some).await.is_ok() {
        let (mut pause, mut said, mut has_arrived) = (FIRST_NOTICE, String::new(), *shown.borrow());
        while timeout(pause, waits.wait_for(Option::is_none)).await.is_err() {
            let Some(wait) = waits.borrow().clone().filter(|wait| *wait != said) else { continue };
            eprintln!("tiphys: {wait}");
            shown.send_replace(true);
            if report(&wait).await.is_ok() {
                (said, has_arrived) = (wait, true);
            }
            pause = NOTICE_INTERVAL;
        }
        // A wait that began meanwhile replaces the notice. An API that never answered may be out of reach.
        while *shown.borrow() && waits.borrow().is_none() {
            match report("").await {
                Err(error) if has_arrived && !link::is_refusal(&error) => sleep(FIRST_NOTICE).await,
                _ => _ = shown.send_replace(false),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_outage_is_waited_out_until_the_deadline_or_for_half_an_hour_but_not_after_sigterm() {
        let allows = |has_deadline, terminated, minutes: u64| {
            Outages::new(has_deadline, watch::channel(terminated).1, None)
                .allows(Duration::from_secs(60 * minutes))
        };
        assert!(allows(false, false, 29) && !allows(false, false, 31));
        assert!(allows(true, false, 6000));
        assert!(allows(true, true, 0) && !allows(true, true, 1));

        let outages = Outages::new(false, watch::channel(false).1, None);
        assert!(!outages.allows(LIMIT) && !outages.allows(Duration::ZERO));
    }
}
