//! Real workers, engines and databases, with pods in memory. The tests play the coordinator.

mod configmaps;
mod faults;
mod pods;
mod rig;
mod session;
