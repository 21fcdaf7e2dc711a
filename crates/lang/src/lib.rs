//! Argo's language: YAML, spec, tags, expressions, validation and the compiled plan.

pub mod cron;
pub mod duration;
pub mod expr;
pub mod gofmt;
pub mod scope;
pub mod tags;
#[cfg(test)]
mod testing;
pub mod when;

pub use scope::{Lookup, MapScope, Scope};
pub mod plan;
