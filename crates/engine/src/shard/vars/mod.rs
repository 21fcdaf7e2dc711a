//! The variables that tags and expressions see. Each is looked up in the tree when it is asked for.

pub mod capture;
mod facts;
mod found;
mod item;
mod passes;
mod scope;
mod siblings;
pub mod volumes;

pub use self::facts::Facts;
pub use self::found::{ALL_PARAMETERS, Absence, FAILURES, Found, STATUS};
pub use self::item::Item;
pub use self::scope::Vars;
