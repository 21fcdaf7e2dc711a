//! The REST server, its client and the web page.

pub mod fields;
mod listen;
pub mod stream;
pub mod types;

pub use listen::{Tls, serve};
