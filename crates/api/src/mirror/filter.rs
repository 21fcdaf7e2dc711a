//! Which Workflows a list or a watch is about: what the store's query does for the archive.

use tiphys_model::{LabelSelector, LabelTerm};
use tiphys_store::ArchiveFilter;

use super::Entry;
use crate::error::{Code, Result};
use crate::subject::timestamp;

pub fn admits(filter: &ArchiveFilter, entry: &Entry) -> bool {
    let run = &entry.brief;
    let label = |key: &str| entry.labels.iter().find(|(own, _)| **own == *key).map(|(_, value)| &**value);
    let after = |time: Option<_>, bound: Option<_>| {
        bound.is_none_or(|bound| time.is_some_and(|t| t > timestamp(bound)))
    };
    let before = |time: Option<_>, bound: Option<_>| {
        bound.is_none_or(|bound| time.is_some_and(|t| t < timestamp(bound)))
    };
    filter.namespace.as_ref().is_none_or(|namespace| run.namespace == *namespace)
        && filter.labels.matches(label)
        && filter.name.as_ref().is_none_or(|name| run.name == *name)
        && filter.other_name.as_ref().is_none_or(|name| run.name != *name)
        && filter.name_prefix.as_ref().is_none_or(|prefix| run.name.starts_with(prefix))
        && filter.name_part.as_ref().is_none_or(|part| run.name.contains(part))
        && after(run.created_at, filter.created_after)
        && after(run.started_at, filter.started_after)
        && before(run.started_at, filter.started_before)
        && before(run.finished_at, filter.finished_before)
}

/// Reads a caller's label selector.
pub fn label_selector(text: &str) -> Result<LabelSelector> {
    /// Each is a subquery.
    const MAX_TERMS: usize = 32;
    const MAX_VALUES: usize = 256;
    let is_short = |term: &LabelTerm| term.values.as_ref().is_none_or(|values| values.len() <= MAX_VALUES);
    LabelSelector::parse(text)
        .filter(|selector| selector.terms.len() <= MAX_TERMS && selector.terms.iter().all(is_short))
        .ok_or_else(|| Code::Invalid.because(format!("cannot read the label selector {text:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_of_too_many_terms_or_values_is_refused() {
        let terms = |count| vec!["a"; count].join(",");
        assert!(label_selector(&terms(32)).is_ok() && label_selector(&terms(33)).is_err());
        let values = |count| label_selector(&format!("a in ({})", terms(count)));
        assert!(values(256).is_ok() && values(257).is_err());
    }
}
