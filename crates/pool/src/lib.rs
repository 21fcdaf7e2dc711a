//! How a pool's pods claim items. No I/O and no clock.
//!
//! ```text
//!  engine ──commit──▶ queue ──▶ Claims ◀──Request, Reply──▶ Window ──▶ processes
//!     ▲                           │     in any API replica   in a pod
//!     └────────letters────────────┘
//! ```
//!
//! A pod has one [`Request`] under way at a time. Each says all that the pod holds, so none has to arrive,
//! and a claim that it does not name has not run. A claim is committed before its [`Reply`] is sent. It ends
//! only when the pod reports it, leaves it out, or has itself ended.

mod claims;
mod message;
#[cfg(test)]
mod tests;
mod window;

pub use claims::{Changes, Claims, Queued, Record, reads_queue};
pub use message::{Claim, Reply, Request};
pub use window::Window;
