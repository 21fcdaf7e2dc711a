//! The examples that cannot be compared, and the differences that are meant.

/// Examples by the beginning of their names, and why they are left out.
pub const LEFT_OUT: [(&str, &str); 3] = [
    ("fun-with-gifs", "Kubernetes refuses one of its labels"),
    ("synchronization-db-", "Argo's controller would need a database"),
    ("fibonacci-seq-conditional-param", "its recursion ends only on computed outputs"),
];

/// The beginning of a case's name, a part of each of its differences, and the reason.
/// `docs/compatibility.md` lists them too.
const MEANT: [(&str, &[&str], &str); 1] = [(
    "loops-arbitrary-sequential-steps",
    &["outboundNodes is [] in Argo"],
    "Argo gives a Steps node that failFast ends no outbound nodes, which cuts off what follows it",
)];

/// The reason, if every one of these differences is meant.
pub fn reason(case: &str, differences: &[String]) -> Option<&'static str> {
    let (_, parts, reason) = MEANT.iter().find(|(name, ..)| case.starts_with(name))?;
    differences.iter().all(|line| parts.iter().any(|part| line.contains(part))).then_some(reason)
}
