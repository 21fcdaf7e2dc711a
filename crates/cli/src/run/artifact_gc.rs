//! Waits for the coordinator's artifact GC. On a cluster that goes on after a run, and here nothing does.

use anyhow::Result;
use serde_json::Value;
use tiphys_cluster::{Kind, Objects, Preconditions, Selection, found};
use tiphys_model::json::list;
use tiphys_model::{Run, Time};
use tiphys_store::{Chore, Store};

use super::POLL;
use super::folder::Folder;
use super::manifests::Manifests;
use crate::exit::remark;

/// The coordinator would go on for most of a day, which nobody waits for at a terminal.
const MOST_FAILURES: u32 = 3;
/// A folder's earlier runs are owed something only if they left it undone.
const MOST_RUNS: usize = 100;

/// Whether the run may have artifacts to delete. One that has none does not wait for the coordinator to
/// find that out, which takes up to a second.
pub fn is_mentioned(manifests: &Manifests) -> bool {
    fn mentions(value: &Value) -> bool {
        let is_it = |(key, value): (&String, _)| key.eq_ignore_ascii_case("artifactGC") || mentions(value);
        value.as_object().into_iter().flatten().any(is_it) || list(value).iter().any(mentions)
    }
    mentions(&manifests.workflow) || manifests.library.iter().any(|(_, object)| mentions(object))
}

/// Returns when nothing is owed to `run` or to the one that it replaced, or when the rest keeps failing.
pub async fn finish(store: &Store, folder: &Folder, run: &Run, is_mentioned: bool) -> Result<()> {
    // A temporary folder takes its Workflow with it, and nobody could act on `OnWorkflowDeletion` later.
    let is_deleted = is_mentioned && !folder.is_kept();
    if is_deleted {
        let only_if = Preconditions::uid(&run.uid);
        found(folder.files.delete(Kind::Workflow, &run.namespace, &run.name, &only_if).await)?;
    }
    // The coordinator must have noticed every Workflow that is gone. Others may have come through the API.
    until(async || {
        let present = store.runs().present_objects().await?;
        let objects = folder.files.list_all(Kind::Workflow, &Selection::default()).await?;
        let stays = |uid: &String| {
            !(is_deleted && *uid == run.uid) && objects.iter().any(|object| object["metadata"]["uid"] == *uid)
        };
        Ok(present.iter().all(|(uid, ..)| stays(uid)))
    })
    .await?;
    if is_mentioned {
        until(async || {
            let is_settled = store.runs().get(run.id).await?.is_none_or(|run| run.settled);
            Ok(is_settled && store.chores().unplanned_runs(1).await?.is_empty())
        })
        .await?;
    }

    let (mut owed, mut has_told) = (Vec::new(), false);
    until(async || {
        owed = store.chores().due(Chore::CompletionArtifacts, Time(i64::MAX), MOST_RUNS).await?;
        owed.extend(store.chores().due(Chore::DeletionArtifacts, Time(i64::MAX), MOST_RUNS).await?);
        let is_over = owed.iter().all(|(_, failures)| *failures >= MOST_FAILURES);
        if !is_over && !std::mem::replace(&mut has_told, true) {
            remark("Deleting artifacts, as artifactGC asks. Press Ctrl-C to leave them.");
        }
        Ok(is_over)
    })
    .await?;
    if let Some((run, _)) = owed.first() {
        let outlook = if folder.is_kept() { " Later runs in this --state try again." } else { "" };
        remark(&format!("warning: some artifacts of {} could not be deleted.{outlook}", run.name));
    }
    Ok(())
}

/// Waits out an outage of the database too.
async fn until(mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    loop {
        match holds().await {
            Ok(true) => return Ok(()),
            Err(error) if !error.downcast_ref().is_some_and(tiphys_store::Error::is_transient) => {
                return Err(error);
            }
            Ok(false) | Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}
