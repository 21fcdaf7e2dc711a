//! The `tiphys` binary, as its users run it.

mod cases;
mod examples;
mod local;
mod run;
mod runtime;
