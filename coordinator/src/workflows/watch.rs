//! What enqueues a Workflow: the Workflow watch, commands, and a slow poll for hints that were lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tiphys_cluster::{Kind, Objects, Selection, Watched};
use tiphys_store::Store;
use tokio::time::sleep;

use crate::cleanup::{TtlTimers, Unarchived};
use crate::decide::Urgency;
use crate::decide::lifecycle::{WatchEvent, Workflow};
use crate::name::Name;
use crate::queues::Queues;
use crate::trouble::{RETRY_PAUSE, Reporter};

/// A user waits for the answer to a command, and the query reads an index that is nearly always empty.
const COMMAND_POLL: Duration = Duration::from_millis(200);
const VERSION_POLL: Duration = Duration::from_secs(3);

pub(crate) struct WorkflowWatch {
    pub store: Store,
    pub queues: Arc<Queues>,
    pub ttl_timers: Arc<TtlTimers>,
    pub unarchived: Arc<Unarchived>,
    pub reporter: Reporter,
}

impl WorkflowWatch {
    pub async fn follow(self, objects: Arc<dyn Objects>, selection: Selection) {
        let mut events = objects.watch(Kind::Workflow, selection);
        // The UIDs in the list that is under way.
        let mut listed: Option<BTreeSet<String>> = None;
        while let Some(event) = events.next().await {
            match event.map(Workflow::from) {
                Watched::ListStarted => listed = Some(BTreeSet::new()),
                Watched::Seen(object) => {
                    if let Some(listed) = &mut listed {
                        listed.insert(object.uid().into());
                    }
                    self.ttl_timers.handle_seen(&object);
                    self.unarchived.handle_seen(&object);
                    if object.needs_reconciling() {
                        self.queues.note_event(&object.name(), WatchEvent::Seen(object.compact()));
                    }
                }
                Watched::Left(object) => {
                    self.ttl_timers.handle_left(&object);
                    self.queues.note_event(&object.name(), WatchEvent::Missing);
                }
                Watched::ListEnded => self.find_missing(&listed.take().unwrap_or_default()).await,
            }
        }
    }

    /// Finds the objects that went while nobody watched.
    async fn find_missing(&self, listed: &BTreeSet<String>) {
        let present = loop {
            match self.store.runs().present_objects().await {
                Ok(present) => break present,
                Err(error) => self.reporter.report("comparing runs with their objects", error),
            }
            sleep(RETRY_PAUSE).await;
        };
        for (_, namespace, name) in present.into_iter().filter(|(uid, ..)| !listed.contains(uid)) {
            self.queues.note_event(&Name { namespace, name }, WatchEvent::Missing);
        }
    }
}

pub(crate) async fn poll_commands(store: Store, queues: Arc<Queues>, reporter: Reporter) {
    loop {
        match store.commands().commanded_names().await {
            Ok(names) => {
                for (namespace, name) in names {
                    queues.enqueue(&Name { namespace, name }, Urgency::Change);
                }
            }
            Err(error) => reporter.report("looking for commands", error),
        }
        sleep(COMMAND_POLL).await;
    }
}

/// Finds the commits and barriers whose hints were lost.
pub(crate) async fn poll_versions(store: Store, queues: Arc<Queues>, reporter: Reporter) {
    let mut known = BTreeMap::new();
    loop {
        sleep(VERSION_POLL).await;
        match store.runs().versions().await {
            Ok(versions) => {
                for (run, version) in
                    versions.iter().filter(|(run, version)| known.get(*run) != Some(*version))
                {
                    queues.enqueue_run(*run, if *version < 0 { Urgency::Final } else { Urgency::Progress });
                }
                known = versions;
            }
            Err(error) => reporter.report("looking for progress", error),
        }
    }
}
