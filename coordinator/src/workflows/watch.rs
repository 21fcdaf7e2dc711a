//! What calls for a visit: the Workflow watch, commands, and a slow poll for hints that were lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tiphys_cluster::{Kind, Selection, Watched};
use tokio::time::sleep;

use super::agenda::Sighting;
use super::object::Workflow;
use super::{Name, Urgency};
use crate::term::{RETRY_PAUSE, Term};

/// A user waits for the answer to a command, and the query reads an index that is nearly always empty.
const COMMAND_POLL: Duration = Duration::from_millis(200);
const VERSION_POLL: Duration = Duration::from_secs(3);
/// On a namespace: how many of its workflows may run at once.
const PARALLELISM_LIMIT: &str = "workflows.argoproj.io/parallelism-limit";

pub(super) async fn workflows(term: Arc<Term>) {
    let mut events = term.objects.watch(Kind::Workflow, term.config.selection());
    // The UIDs in the list that is under way.
    let mut listed: Option<BTreeSet<String>> = None;
    while let Some(event) = events.next().await {
        match event.map(Workflow::from) {
            Watched::ListStarted => listed = Some(BTreeSet::new()),
            Watched::Seen(object) => {
                if let Some(listed) = &mut listed {
                    listed.insert(object.uid().into());
                }
                if object.is_tracked() || !object.is_completed() {
                    term.workflows.sight(&object.name(), Sighting::Seen(object));
                }
            }
            Watched::Left(object) => term.workflows.sight(&object.name(), Sighting::Missed),
            Watched::ListEnded => find_missing(&term, &listed.take().unwrap_or_default()).await,
        }
    }
}

/// Finds the objects that went while nobody watched.
async fn find_missing(term: &Term, listed: &BTreeSet<String>) {
    let present = loop {
        match term.store.runs().present_objects().await {
            Ok(present) => break present,
            Err(error) => term.complain("comparing runs with their objects", error),
        }
        sleep(RETRY_PAUSE).await;
    };
    for (_, namespace, name) in present.into_iter().filter(|(uid, ..)| !listed.contains(uid)) {
        term.workflows.sight(&Name { namespace, name }, Sighting::Missed);
    }
}

/// A controller of one namespace has no right to watch namespaces, and has its own `parallelism`.
pub(super) async fn namespaces(term: Arc<Term>) {
    if term.config.namespace.is_some() {
        return;
    }
    let selection = Selection { labels: PARALLELISM_LIMIT.into(), ..Selection::default() };
    let mut events = term.objects.watch(Kind::Namespace, selection);
    let (mut known, mut unlisted) = (BTreeSet::<String>::new(), BTreeSet::new());
    let set = |namespace: &str, limit| term.workflows.release(|queue| queue.set_limit(namespace, limit));
    while let Some(event) = events.next().await {
        match event.map(|namespace| namespace["metadata"].clone()) {
            Watched::ListStarted => unlisted.append(&mut known),
            Watched::Seen(metadata) => {
                let name = metadata["name"].as_str().unwrap_or_default();
                set(name, metadata["labels"][PARALLELISM_LIMIT].as_str().and_then(|text| text.parse().ok()));
                unlisted.remove(name);
                known.insert(name.into());
            }
            Watched::Left(metadata) => {
                let name = metadata["name"].as_str().unwrap_or_default();
                set(name, None);
                known.remove(name);
            }
            Watched::ListEnded => {
                std::mem::take(&mut unlisted).iter().for_each(|name| set(name, None));
                term.workflows.release(|queue| queue.awaits_limits = false);
            }
        }
    }
}

pub(super) async fn commands(term: Arc<Term>) {
    loop {
        match term.store.commands().commanded_names().await {
            Ok(names) => {
                for (namespace, name) in names {
                    term.workflows.nudge(&Name { namespace, name }, Urgency::Change);
                }
            }
            Err(error) => term.complain("looking for commands", error),
        }
        sleep(COMMAND_POLL).await;
    }
}

/// Finds the commits and barriers whose hints were lost.
pub(super) async fn versions(term: Arc<Term>) {
    let mut known = BTreeMap::new();
    loop {
        sleep(VERSION_POLL).await;
        match term.store.runs().versions().await {
            Ok(versions) => {
                for (run, version) in
                    versions.iter().filter(|(run, version)| known.get(*run) != Some(*version))
                {
                    term.workflows
                        .nudge_run(*run, if *version < 0 { Urgency::Final } else { Urgency::Progress });
                }
                known = versions;
            }
            Err(error) => term.complain("looking for progress", error),
        }
    }
}
