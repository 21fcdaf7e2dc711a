//! Lists of workflows: those in the cluster, unfinished and newest first, and then the archive.
//!
//! Kubernetes lists by name, so every page reads the whole collection, and keeps only what may be on it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::Value;
use tiphys_cluster::{Kind, Paging, Selection};
use tiphys_store::{ArchiveFilter, LabelTerm};

use crate::call::Call;
use crate::error::{Code, Result};
use crate::subject::{metadata, outline, timestamp};
use crate::types::RunBrief;

/// Workflow objects can be large, so fewer than usual are in memory at once.
const READ_AT_ONCE: u32 = 200;

pub struct Request {
    /// Its `labels` are filled in from `selector`.
    pub filter: ArchiveFilter,
    pub selector: Option<String>,
    pub offset: usize,
    pub limit: usize,
}

pub struct Page<T> {
    pub items: Vec<T>,
    /// The offset of the next page.
    pub next: Option<String>,
    pub resource_version: String,
}

/// Unfinished first, then by the time of finishing, as Argo sorts.
fn order(run: &RunBrief) -> impl Ord + use<> {
    (run.finished_at.map(Reverse), Reverse(run.created_at), run.namespace.clone(), run.name.clone())
}

/// `shape` keeps of a Workflow what the caller needs.
pub async fn workflows<T>(call: &Call, request: Request, shape: impl Fn(Value) -> T) -> Result<Page<T>> {
    let Request { mut filter, selector, offset, limit } = request;
    filter.labels = label_terms(selector.as_deref().unwrap_or_default())?;
    let (mut kept, mut live, end) = (Vec::new(), BTreeSet::new(), offset.saturating_add(limit));
    let resource_version = each_page(call, &call.selection(selector.as_deref()), |page| {
        for workflow in page {
            let run = RunBrief::of(&workflow);
            if admits(&filter, &run) {
                kept.push((order(&run), shape(workflow)));
                live.insert(run.uid);
            }
        }
        kept.sort_by(|(a, _), (b, _)| a.cmp(b));
        kept.truncate(end);
    })
    .await?;
    let mut items: Vec<T> = kept.into_iter().skip(offset).map(|(_, item)| item).collect();
    let mut more = live.len() > end;
    if !more {
        let room = limit - items.len();
        filter.only_deleted = true;
        let archived =
            call.api.store.archived_runs(&filter, offset.saturating_sub(live.len()), room + 1).await?;
        more = archived.len() > room;
        let archived = archived.iter().take(room).filter(|run| !live.contains(&run.uid));
        items.extend(archived.map(|run| shape(outline(run))));
    }
    Ok(Page { items, next: more.then(|| end.to_string()), resource_version })
}

pub async fn latest(call: &Call) -> Result<Option<Value>> {
    let mut latest = None;
    let age = |workflow: &Value| metadata(workflow, "creationTimestamp").to_owned();
    each_page(call, &call.selection(None), |page| {
        latest = page.into_iter().chain(latest.take()).max_by_key(age)
    })
    .await?;
    Ok(latest)
}

async fn each_page(call: &Call, selection: &Selection, mut take: impl FnMut(Vec<Value>)) -> Result<String> {
    let mut paging = Paging { limit: Some(READ_AT_ONCE), after: None };
    loop {
        let page = call.objects.list(Kind::Workflow, selection, &paging).await?;
        take(page.items);
        paging.after = page.next;
        if paging.after.is_none() {
            return Ok(page.resource_version);
        }
    }
}

/// What the store's query does for the archive, but for labels, which Kubernetes has applied.
fn admits(filter: &ArchiveFilter, run: &RunBrief) -> bool {
    let after = |time: Option<_>, bound: Option<_>| {
        bound.is_none_or(|bound| time.is_some_and(|t| t > timestamp(bound)))
    };
    let before = |time: Option<_>, bound: Option<_>| {
        bound.is_none_or(|bound| time.is_some_and(|t| t < timestamp(bound)))
    };
    filter.name.as_ref().is_none_or(|name| run.name == *name)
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
