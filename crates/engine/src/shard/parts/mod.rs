//! The parts of a shard. Each owns its fields, and none knows how a node is stepped.

pub mod agenda;
pub mod census;
pub mod failures;
pub mod gather;
pub mod limits;
pub mod outbox;
pub mod permits;
pub mod reads;
pub mod scratch;
pub mod tasks;
pub mod tree;
pub mod unreleased;
pub mod waits;
