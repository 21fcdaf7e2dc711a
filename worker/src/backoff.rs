//! How long to wait before trying again.

use std::time::Duration;

/// 100 ms after the first failure, doubling up to `longest`.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    Duration::from_millis(100 << failures.saturating_sub(1).min(16)).min(longest)
}
