//! The body of each kind of node: a `step` that the pipeline calls, and a `handle_` for each of its inputs.

pub mod attempt;
pub mod dag;
pub mod fanout;
pub mod item;
pub mod pod;
pub mod pool;
pub mod retry;
pub mod root;
pub mod steps;
pub mod suspend;
