//! The coordinator's decisions, as synchronous state machines.
//!
//! Nothing here does I/O, reads a clock or depends on hash order, so a seeded simulation can drive it.
//! [`Mailbox`] turns letters and orders into one batch of writes, [`Placement`] says which worker has which
//! slot, and [`Queue`] says which workflows may start.

mod ledger;
mod locks;
mod mailbox;
mod partition;
mod placement;
mod queue;

pub use locks::LockCount;
pub use mailbox::{Mailbox, Order};
pub use partition::{load, partition};
pub use placement::{Layout, Moves, Placement};
pub use queue::{Queue, Ticket};
