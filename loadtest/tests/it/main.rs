//! The test tools, tested against real servers and without Tiphys.

mod floor;
mod kubelet;
mod program;
mod servers;

use tiphys_loadtest::stack::{Builder, Stack};

/// A namespace, a kubelet and a checker.
fn without_tiphys() -> Builder {
    Stack::builder("absent").coordinators(0).workers(0)
}
