//! A deterministic simulation: the real engine, worker and coordinator state machines on a simulated
//! store, network, clock and Kubernetes. One seed replays a run.
//!
//! The SQL, the gRPC stream and the async shells are not in it. The tests on real processes cover those.

mod chaos;
mod checker;
mod db;
mod generate;
mod kube;
mod kubelet;
mod leader;
pub mod play;
mod rng;
pub mod scenario;
mod sim;
mod worker;

pub use db::Damage;
pub use sim::{Options, Sabotage, Sim, Tree};
