//! `workflow-events`: a stream of changes to workflows, behind `argo wait` and `argo watch`.

use std::collections::{BTreeMap, BTreeSet};

use axum::response::Response;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tiphys_cluster::{Kind, Watched};

use crate::call::Call;
use crate::error::Result;
use crate::fields::Fields;
use crate::listing::label_terms;
use crate::stream::Framing;
use crate::subject::metadata;

pub async fn watch(mut call: Call) -> Result<Response> {
    let labels = call.params.get("listOptions.labelSelector");
    // A watch waits out every error, so a bad selector has to be refused here.
    label_terms(labels.unwrap_or_default())?;
    super::list_request(&call)?;
    let mut selection = call.selection(labels);
    let mut events =
        Events { since: call.params.value("listOptions.resourceVersion")?.unwrap_or(0), ..Events::default() };
    let mut first = None;
    if let Some(name) = call.params.field("metadata.name").filter(|_| !call.namespace.is_empty()) {
        // A consistent read, so that no cache shows the workflow as it was before the caller's last action.
        call.name = name.into();
        let workflow = call.workflow().await?;
        selection.fields = format!("metadata.name={}", metadata(&workflow, "name"));
        events.since = version(&workflow).unwrap_or(0);
        events.remember(&workflow);
        first = Some(("ADDED", workflow));
    } else {
        selection.fields = call
            .params
            .field_terms()
            .filter(|term| term.starts_with("metadata."))
            .collect::<Vec<_>>()
            .join(",");
    }
    let later =
        call.objects.watch(Kind::Workflow, selection).flat_map(move |event| stream::iter(events.of(event)));
    let fields = Fields::parse(&call.params.get("fields").unwrap_or_default().replace("result.object.", ""));
    let frames = stream::iter(first).chain(later).map(move |(kind, mut object)| {
        fields.apply(&mut object);
        json!({"result": {"type": kind, "object": object}})
    });
    Ok(Framing::wanted_by(&call.headers).respond(frames.take_until(call.revoked())))
}

fn version(object: &Value) -> Option<u64> {
    metadata(object, "resourceVersion").parse().ok()
}

/// Turns a watch that lists again now and then into one sequence of changes.
#[derive(Default)]
struct Events {
    /// The caller knows of everything up to this version.
    since: u64,
    /// Enough of each object, by UID, to say that it was deleted.
    known: BTreeMap<String, Value>,
    /// Those that the list under way has not shown yet.
    unlisted: BTreeSet<String>,
}

impl Events {
    /// Answers with the version that was known before.
    fn remember(&mut self, object: &Value) -> Option<Option<u64>> {
        let stub =
            ["namespace", "name", "uid", "resourceVersion"].map(|field| (field, metadata(object, field)));
        let stub = json!({"metadata": BTreeMap::from(stub)});
        self.known.insert(metadata(object, "uid").into(), stub).as_ref().map(version)
    }

    fn of(&mut self, event: Watched<Value>) -> Vec<(&'static str, Value)> {
        match event {
            Watched::ListStarted => {
                self.unlisted = self.known.keys().cloned().collect();
                Vec::new()
            }
            Watched::Seen(object) => {
                self.unlisted.remove(metadata(&object, "uid"));
                let (before, now) = (self.remember(&object), version(&object));
                let is_old = now.is_some_and(|now| now <= self.since || before == Some(Some(now)));
                Vec::from_iter(
                    (!is_old).then_some((if before.is_some() { "MODIFIED" } else { "ADDED" }, object)),
                )
            }
            Watched::ListEnded => {
                let gone =
                    std::mem::take(&mut self.unlisted).into_iter().filter_map(|uid| self.known.remove(&uid));
                gone.map(|stub| ("DELETED", stub)).collect()
            }
            Watched::Left(object) => {
                self.known.remove(metadata(&object, "uid"));
                vec![("DELETED", object)]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(uid: &str, version: u64) -> Watched<Value> {
        Watched::Seen(json!({"metadata": {"uid": uid, "resourceVersion": version.to_string()}}))
    }

    fn told(since: u64, watched: impl IntoIterator<Item = Watched<Value>>) -> Vec<String> {
        let mut events = Events { since, ..Events::default() };
        let events = watched.into_iter().flat_map(|event| events.of(event));
        events.map(|(kind, object)| format!("{kind} {}", metadata(&object, "uid"))).collect()
    }

    #[test]
    fn a_second_list_tells_only_what_changed() {
        let first = [Watched::ListStarted, seen("a", 1), seen("b", 2), seen("c", 3), Watched::ListEnded];
        let second = [Watched::ListStarted, seen("a", 1), seen("b", 4), Watched::ListEnded];
        assert_eq!(
            told(0, first.into_iter().chain(second)),
            ["ADDED a", "ADDED b", "ADDED c", "MODIFIED b", "DELETED c"]
        );
    }

    #[test]
    fn a_stale_cache_cannot_show_the_time_before_a_retry() {
        assert_eq!(told(5, [seen("a", 4), seen("a", 5), seen("a", 6)]), ["MODIFIED a"]);
    }
}
