//! All SQL, for PostgreSQL and SQLite. Each query is written once: the `sql` module says how.
//!
//! The store decides nothing. It fences writes, and turns rows into the records of `tiphys-model`.

mod connect;
mod error;
mod mail;
pub mod metrics;
mod parcels;
mod pool;
mod records;
pub mod sql;
mod value;

pub use connect::{Backend, Identity, SLOTS, Store};
pub use error::{Error, Result};
pub use parcels::Direction;
pub use pool::Tx;
