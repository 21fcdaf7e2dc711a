//! The executor as a process, run the way the local runtime runs it.

mod artifacts;
mod buckets;
mod commands;
mod git;
mod harness;
mod logs;
mod parcels;
mod requests;
mod resources;
mod s3;
