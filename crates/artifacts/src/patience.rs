//! Waiting out an outage.

use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A request that takes longer is worth telling of.
const SLOW: Duration = Duration::from_secs(20);

/// Decides how long trouble is waited out, and may tell somebody of it.
pub trait Patience: Send + Sync {
    /// Whether to try again, now that the trouble has lasted this long.
    fn allows(&self, lasted: Duration) -> bool;

    /// Hears what is being waited for, and `None` when that wait is over.
    fn announce(&self, _wait: Option<String>) {}
}

/// A fixed limit.
impl Patience for Duration {
    fn allows(&self, lasted: Duration) -> bool {
        lasted < *self
    }
}

/// The tries at one request.
pub struct Retries<'a> {
    patience: &'a dyn Patience,
    subject: String,
    first_failure: Option<Instant>,
    pause: Duration,
    has_announced: bool,
}

impl<'a> Retries<'a> {
    pub fn new(patience: &'a dyn Patience, subject: impl Into<String>) -> Self {
        Self {
            patience,
            subject: subject.into(),
            first_failure: None,
            pause: FIRST_PAUSE,
            has_announced: false,
        }
    }

    /// Awaits one try. A server that hangs is an outage too.
    pub async fn watch<T>(&mut self, attempt: impl Future<Output = T>) -> T {
        let mut attempt = pin!(attempt);
        if let Ok(done) = timeout(SLOW, &mut attempt).await {
            return done;
        }
        self.announce("it has not answered yet");
        attempt.await
    }

    /// Pauses after a failed try. False if it is time to give up.
    pub async fn pause(&mut self, trouble: &str) -> bool {
        if !self.patience.allows(self.first_failure.get_or_insert_with(Instant::now).elapsed()) {
            return false;
        }
        self.announce(trouble);
        sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        true
    }

    /// The work has got further, so any later trouble is a new outage.
    pub fn advanced(&mut self) {
        (self.first_failure, self.pause) = (None, FIRST_PAUSE);
        if std::mem::take(&mut self.has_announced) {
            self.patience.announce(None);
        }
    }

    fn announce(&mut self, trouble: &str) {
        self.has_announced = true;
        self.patience.announce(Some(format!("waiting for {}: {trouble}", self.subject)));
    }
}

impl Drop for Retries<'_> {
    fn drop(&mut self) {
        self.advanced();
    }
}
