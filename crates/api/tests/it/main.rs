//! The REST server on a socket, over objects in files. The tests with real clients are in `crates/cli`.

mod server;
mod streams;
