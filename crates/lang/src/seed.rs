//! Where sprig's random values come from.
//!
//! An expression is evaluated again after every restart, and must then give what it gave before. So
//! its values are derived, from a secret of the run and from the place at which it stands.

use std::fmt;

use sha2::{Digest, Sha256};

/// Knowing one seed, or all the values drawn from it, tells nothing of another.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Seed([u8; 32]);

impl Seed {
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self::default().at(secret)
    }

    /// The seed of one place within this one, such as a node of a run or a field of a node.
    #[must_use]
    pub fn at(&self, place: impl AsRef<[u8]>) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(place).finalize().into())
    }

    /// The `index`th random number of this seed.
    pub(crate) fn number(&self, index: u64) -> u64 {
        let Self(bytes) = self.at(index.to_be_bytes());
        u64::from_be_bytes(std::array::from_fn(|at| bytes[at]))
    }
}

/// By hand, to keep it out of logs.
impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Seed")
    }
}
