//! The executor as a process, run the way the local runtime runs it.

mod artifacts;
mod commands;
mod harness;
mod parcels;
mod requests;
mod resources;
mod s3;
