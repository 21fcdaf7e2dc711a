//! The `tiphys` binary, as its users run it.

mod cases;
mod clients;
mod commands;
mod coordinator;
mod examples;
mod local;
mod run;
mod runtime;
