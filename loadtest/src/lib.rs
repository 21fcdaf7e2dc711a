//! A test cluster, a scripted kubelet, faults, the checker of the promises, and benchmarks.
//!
//! This crate judges Tiphys from outside, so it depends on no other crate of the workspace.

pub mod control_plane;
pub mod ports;
pub mod postgres;
pub mod process;
pub mod tools;
