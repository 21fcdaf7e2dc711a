//! All that a variable's value may depend on.

use tiphys_model::Time;

use crate::Program;
use crate::shard::parts::tree::Tree;

#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub program: &'a Program,
    pub tree: &'a Tree,
    pub generation: u32,
    /// When the workflow began to run.
    pub started_at: Time,
    pub now: Time,
}
