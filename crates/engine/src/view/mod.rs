//! A run as Argo's clients know it. The engine never reads any of this back.

mod graph;
mod node;
mod selector;
mod status;

pub use graph::{Layout, nodes};
pub use node::{is_visible, node};
pub use selector::Selector;
pub use status::{CUT_MARK, STATUS_ROWS, full_status, has_cut_outputs, status};
