//! A deterministic simulation: the real engine, worker and coordinator state machines on a simulated
//! store, network, clock and Kubernetes. One seed replays a run.
//!
//! [`Sim`] holds the processes, which are the `leader`, each `worker` and the `pool_pods`, and the `world` that they
//! act on: the `clock`, the `network`, the `database` with its `runs` and `queues`, the `cluster` of pods, and
//! the Workflow `objects` that a `user` edits, with the `checker` looking on.
//!
//! It hands each `event` to the part that it is for.
//! Processes reach each other only through events.
//!
//! The SQL, the gRPC stream and the async shells are not in it. The tests on real processes cover those.

mod checker;
mod clock;
mod cluster;
mod database;
mod event;
mod faults;
mod generate;
mod leader;
mod network;
mod objects;
mod options;
pub mod play;
mod pool_pods;
mod queues;
mod rng;
mod runs;
pub mod scenario;
mod sim;
mod user;
mod worker;
mod world;

pub use checker::Feature;
pub use database::Damage;
pub use options::{Options, Sabotage};
pub use sim::{Sim, Tree};
