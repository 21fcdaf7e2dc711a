//! The shard state machine, the pod builder and the Argo view. No I/O, no clock and no async.

pub mod pod;
mod port;

pub use port::{Action, Input, Note, PodEvent, Turn, Want};
