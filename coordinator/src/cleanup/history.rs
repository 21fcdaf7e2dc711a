//! `retentionPolicy`: deleting the oldest finished Workflows of each phase. Their runs stay in the archive.
//!
//! It has a watch of its own, and only while there is a policy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use serde_json::Value;
use tiphys_cluster::{Kind, Objects, Selection, Watched, found};
use tiphys_lang::configuration::RetentionPolicy;
use tiphys_model::{Phase, Time, labels};
use tokio::time::{Instant, sleep_until};

use super::progress::POLL;
use crate::config::Configured;
use crate::cron;
use crate::decide::lifecycle::Workflow;
use crate::name::Name;
use crate::objects::{as_read, awaits_archiving, time};
use crate::trouble::{Reporter, Result};

/// In one pass. The watch is not read meanwhile.
const MOST_DELETIONS: usize = 100;

/// Sorts by age. Creation times have whole seconds, so many are equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    created_at: Option<Time>,
    finished_at: Option<Time>,
    name: Name,
    version: String,
    awaits_archiving: bool,
}

#[derive(Default)]
struct Finished {
    /// Until the list has ended, the newest may be missing.
    is_whole: bool,
    by_name: BTreeMap<Name, (Phase, Entry)>,
    by_phase: BTreeMap<Phase, BTreeSet<Entry>>,
}

impl Finished {
    fn handle_event(&mut self, event: Watched<Workflow>) {
        match event {
            Watched::ListStarted => *self = Self::default(),
            Watched::ListEnded => self.is_whole = true,
            Watched::Left(object) => self.remove(&object.name()),
            Watched::Seen(object) => {
                let name = object.name();
                self.remove(&name);
                if let Some(phase) = Phase::parse(object.phase()).filter(|_| !object.is_deleting()) {
                    let entry = Entry {
                        created_at: time(&object["metadata"]["creationTimestamp"]),
                        finished_at: time(&object["status"]["finishedAt"]),
                        name: name.clone(),
                        version: object.version().into(),
                        awaits_archiving: awaits_archiving(&object),
                    };
                    self.by_phase.entry(phase).or_default().insert(entry.clone());
                    self.by_name.insert(name, (phase, entry));
                }
            }
        }
    }

    fn remove(&mut self, name: &Name) {
        if let Some((phase, entry)) = self.by_name.remove(name) {
            self.by_phase.entry(phase).or_default().remove(&entry);
        }
    }

    fn surplus(&self, policy: RetentionPolicy) -> impl Iterator<Item = &Entry> {
        let kept = [
            (Phase::Succeeded, policy.succeeded),
            (Phase::Failed, policy.failed),
            (Phase::Error, policy.errored),
        ];
        let phases = kept.into_iter().filter(|_| self.is_whole);
        let phases = phases.filter_map(|(phase, kept)| Some((self.by_phase.get(&phase)?, kept as usize)));
        let oldest =
            phases.flat_map(|(entries, kept)| entries.iter().take(entries.len().saturating_sub(kept)));
        oldest.filter(|entry| !entry.awaits_archiving)
    }
}

pub(crate) struct HistoryLimit {
    pub objects: Arc<dyn Objects>,
    pub instance_id: Option<String>,
    pub configured: Configured,
    pub reporter: Reporter,
}

impl HistoryLimit {
    /// `selection` selects the Workflows that are ours.
    pub async fn serve(mut self, mut selection: Selection) {
        selection.labels.push_str(&format!(",{}=true", labels::COMPLETED));
        while self.configured.wait_for(|it| it.retention_policy.is_some()).await.is_ok() {
            self.enforce(selection.clone()).await;
        }
    }

    /// Returns once there is no policy.
    async fn enforce(&self, selection: Selection) {
        let (mut events, mut finished) = (self.objects.watch(Kind::Workflow, selection), Finished::default());
        loop {
            let mut pause = std::pin::pin!(sleep_until(Instant::now() + POLL));
            loop {
                tokio::select! {
                    Some(event) = events.next() => finished.handle_event(event.map(Workflow::from)),
                    () = &mut pause => break,
                }
            }
            let Some(policy) = self.configured.borrow().retention_policy else { return };
            let surplus: Vec<_> = finished.surplus(policy).take(MOST_DELETIONS).cloned().collect();
            for entry in surplus {
                if let Err(trouble) = self.delete(&entry).await {
                    self.reporter
                        .report("deleting a Workflow that the retentionPolicy does not keep", trouble);
                    break;
                }
            }
        }
    }

    /// One that has changed, as by a retry, is left until the watch has shown that.
    async fn delete(&self, Entry { name: Name { namespace, name }, version, .. }: &Entry) -> Result<()> {
        let is_as_seen = |object: &Value| object["metadata"]["resourceVersion"] == **version;
        let object = found(self.objects.get(Kind::Workflow, namespace, name).await)?;
        if let Some(object) = object.filter(is_as_seen)
            && !cron::still_needs(&*self.objects, self.instance_id.as_deref(), &object).await?
        {
            found(self.objects.delete(Kind::Workflow, namespace, name, &as_read(&object)).await)?;
            tracing::info!(
                namespace,
                workflow = name,
                "deleted, as the retentionPolicy keeps only newer ones"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn seen(name: &str, second: u32, phase: &str) -> Watched<Workflow> {
        let created = format!("2030-01-01T00:00:{second:02}Z");
        let metadata = json!({"name": name, "creationTimestamp": created});
        Watched::Seen(json!({"metadata": metadata, "status": {"phase": phase}}).into())
    }

    #[test]
    fn the_oldest_of_each_phase_go_and_what_left_unnoticed_does_not_count() {
        let mut finished = Finished::default();
        let mut after = |events: Vec<Watched<Workflow>>| {
            events.into_iter().for_each(|event| finished.handle_event(event));
            let surplus = finished.surplus(RetentionPolicy { succeeded: 1, failed: 1, errored: 0 });
            surplus.map(|entry| entry.name.name.clone()).collect::<Vec<_>>().join(" ")
        };
        let all = vec![
            seen("a", 2, "Succeeded"),
            seen("b", 1, "Succeeded"),
            seen("c", 0, "Failed"),
            seen("d", 9, "Error"),
        ];
        assert_eq!(after(all), "");
        assert_eq!(after(vec![Watched::ListEnded]), "b d");
        assert_eq!(after(vec![seen("d", 9, "Failed")]), "b c");
        let pending = json!({labels::COMPLETED: "true", labels::ARCHIVING_STATUS: "Pending"});
        let unarchived = json!({"metadata": {"name": "c", "labels": pending}, "status": {"phase": "Failed"}});
        assert_eq!(after(vec![Watched::Seen(unarchived.into())]), "b");
        assert_eq!(after(vec![Watched::ListStarted, seen("b", 1, "Succeeded"), Watched::ListEnded]), "");
    }
}
