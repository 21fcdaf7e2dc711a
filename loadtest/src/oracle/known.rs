//! The examples that cannot be compared, and the differences that are meant. `docs/compatibility.md`
//! gives the reason for each of those.

use super::case::Case;
use super::facts::{Difference, Facts, WORKFLOW};

/// Examples by the beginning of their names, and why they are left out.
pub const LEFT_OUT: [(&str, &str); 3] = [
    ("fun-with-gifs", "Kubernetes refuses one of its labels"),
    ("synchronization-db-", "Argo's controller would need a database"),
    ("fibonacci-seq-conditional-param", "its recursion ends only on computed outputs"),
];

pub struct Sides<'a> {
    pub case: &'a Case,
    pub argo: &'a Facts,
    pub tiphys: &'a Facts,
}

impl Sides<'_> {
    /// Why this difference is meant, if it is.
    pub fn reason(&self, difference: &Difference) -> Option<&'static str> {
        let _ = (self.tiphys, self.case, self.argo, WORKFLOW, difference);
        None
    }
}
