//! The embedded cluster behind `tiphys run`.
//!
//! [`Files`] stands in for the API server, and several processes share it. For pods there are two
//! runtimes. With [`ProcessPods`] a pod is one more file: the [`Node`] starts a [`supervisor`] for it,
//! which runs its containers as processes and writes its status. [`SimulatedPods`] runs nothing, and
//! [`MixedPods`] chooses between them pod by pod.

mod files;
mod logs;
mod mixed;
mod node;
mod pods;
mod simulated;
mod state;
pub mod supervisor;

use tiphys_model::json::list;

pub use files::Files;
pub use logs::log_tail;
pub use mixed::MixedPods;
pub use node::Node;
pub use pods::ProcessPods;
pub use simulated::SimulatedPods;
pub use state::StateDir;

/// The `nodeName` and the address of every local pod.
const NODE_NAME: &str = "local";
const POD_IP: &str = "127.0.0.1";

/// For a process that was started as `/proc/self/exe`, which `ps` and `top` would list as `exe`.
pub fn name_process() {
    let _ = nix::sys::prctl::set_name(c"tiphys");
}

/// A time as Kubernetes writes it.
fn timestamp(time: tiphys_model::Time) -> String {
    jiff::Timestamp::from_second(time.as_secs()).unwrap_or(jiff::Timestamp::MAX).to_string()
}

/// A JSON string, or "".
fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}
