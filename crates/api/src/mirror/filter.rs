//! Which Workflows a list or a watch is about: what the store's query does for the archive.

use tiphys_store::{ArchiveFilter, LabelTerm};

use super::Entry;
use crate::error::{Code, Result};
use crate::subject::timestamp;

pub fn admits(filter: &ArchiveFilter, entry: &Entry) -> bool {
    let run = &entry.brief;
    let holds = |term: &LabelTerm| {
        let label = entry.labels.iter().find(|(key, _)| **key == *term.key);
        let is_listed = |value: &str| term.values.is_empty() || term.values.iter().any(|it| it == value);
        label.is_some_and(|(_, value)| is_listed(value)) != term.negated
    };
    let after = |time: Option<_>, bound: Option<_>| {
        bound.is_none_or(|bound| time.is_some_and(|t| t > timestamp(bound)))
    };
    let before = |time: Option<_>, bound: Option<_>| {
        bound.is_none_or(|bound| time.is_some_and(|t| t < timestamp(bound)))
    };
    filter.namespace.as_ref().is_none_or(|namespace| run.namespace == *namespace)
        && filter.labels.iter().all(holds)
        && filter.name.as_ref().is_none_or(|name| run.name == *name)
        && filter.other_name.as_ref().is_none_or(|name| run.name != *name)
        && filter.name_prefix.as_ref().is_none_or(|prefix| run.name.starts_with(prefix))
        && filter.name_part.as_ref().is_none_or(|part| run.name.contains(part))
        && after(run.created_at, filter.created_after)
        && after(run.started_at, filter.started_after)
        && before(run.started_at, filter.started_before)
        && before(run.finished_at, filter.finished_before)
}

/// Reads a Kubernetes label selector.
pub fn label_terms(selector: &str) -> Result<Vec<LabelTerm>> {
    /// Each is a subquery.
    const MAX_TERMS: usize = 32;
    const MAX_VALUES: usize = 256;
    let mut nested = false;
    let terms = selector.split(|c| {
        nested = c == '(' || nested && c != ')';
        c == ',' && !nested
    });
    let terms: Option<Vec<_>> =
        terms.map(str::trim).filter(|term| !term.is_empty()).map(label_term).collect();
    terms
        .filter(|terms| terms.len() <= MAX_TERMS && terms.iter().all(|term| term.values.len() <= MAX_VALUES))
        .ok_or_else(|| Code::Invalid.because(format!("cannot read the label selector {selector:?}")))
}

fn label_term(term: &str) -> Option<LabelTerm> {
    let is_part = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    let (negated, term) = term.strip_prefix('!').map_or((false, term), |rest| (true, rest.trim_start()));
    let (key, rest) = term.split_at(term.find(|c| !is_part(c)).unwrap_or(term.len()));
    let rest = rest.trim_start();
    let set = |word: &str| rest.strip_prefix(word)?.trim_start().strip_prefix('(')?.strip_suffix(')');
    let (negated, values) = match rest {
        "" => (negated, None),
        _ if negated => return None,
        _ => match rest.strip_prefix("!=").or_else(|| set("notin")) {
            Some(values) => (true, Some(values)),
            None => (
                false,
                Some(rest.strip_prefix("==").or_else(|| rest.strip_prefix('=')).or_else(|| set("in"))?),
            ),
        },
    };
    let values: Vec<String> =
        values.iter().flat_map(|list| list.split(',')).map(|value| value.trim().into()).collect();
    let valid = !key.is_empty() && values.iter().all(|value| value.chars().all(is_part));
    valid.then(|| LabelTerm { key: key.into(), values, negated })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_label_selector_is_read() {
        let terms = label_terms("a, !b,c=1,d == 2,e!=,x.io/f in (1, 2),g notin (3)").unwrap();
        let terms: Vec<_> = terms.iter().map(|it| (it.key.as_str(), it.negated, it.values.len())).collect();
        assert_eq!(
            terms,
            [
                ("a", false, 0),
                ("b", true, 0),
                ("c", false, 1),
                ("d", false, 1),
                ("e", true, 1),
                ("x.io/f", false, 2),
                ("g", true, 1)
            ]
        );
        for bad in ["=a", "!a=b", "a in 1", "a in (1", "a=b c", "a='"] {
            assert!(label_terms(bad).is_err(), "{bad}");
        }
    }
}
