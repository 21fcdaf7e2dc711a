//! Our slots from their lease to their first scan, and the one watch on their pods.

use std::collections::BTreeSet;

use futures::StreamExt;
use tiphys_cluster::{PodFilter, Pods, Watched};
use tiphys_model::Slot;
use tiphys_model::pod::PodView;
use tiphys_store::SlotLease;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::leases::{Leases, Offered};

/// When this many sightings wait, the watch is no longer read, and the API server holds the rest.
const BACKLOG: usize = 4096;

#[derive(Default)]
pub struct Slots {
    leases: Leases,
    /// Those whose pods have been listed since we got them. Only their shards are loaded.
    listed: BTreeSet<Slot>,
    /// Those of `listed` whose busy shards have not been looked for.
    unscanned: BTreeSet<SlotLease>,
    /// The leases have changed since the watch was opened.
    changed: bool,
    watch: Option<(mpsc::Receiver<Watched<PodView>>, AbortOnDropHandle<()>)>,
}

impl Slots {
    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn offer(&mut self, lease: SlotLease) -> Offered {
        let offered = self.leases.offer(lease);
        if offered == Offered::New {
            self.reset(lease.slot);
        }
        offered
    }

    /// Returns whether we held it.
    pub fn spend(&mut self, lease: SlotLease) -> bool {
        let held = self.leases.spend(lease);
        if held {
            self.reset(lease.slot);
        }
        held
    }

    fn reset(&mut self, slot: Slot) {
        self.listed.remove(&slot);
        self.unscanned.retain(|lease| lease.slot != slot);
        // At once, so that the end of a list without this slot is not taken for one with it.
        (self.changed, self.watch) = (true, None);
    }

    /// The lease of a slot whose shards may be loaded.
    pub fn active(&self, slot: Slot) -> Option<SlotLease> {
        if self.listed.contains(&slot) { self.leases.get(slot) } else { None }
    }

    pub fn listed(&self) -> Vec<Slot> {
        self.listed.iter().copied().collect()
    }

    pub fn unscanned(&self) -> Vec<SlotLease> {
        self.unscanned.iter().copied().collect()
    }

    pub fn handle_scanned(&mut self, leases: &[SlotLease]) {
        self.unscanned.retain(|lease| !leases.contains(lease));
    }

    pub fn handle_list_ended(&mut self) {
        for slot in self.leases.slots() {
            if self.listed.insert(slot) {
                self.unscanned.extend(self.leases.get(slot));
            }
        }
    }

    /// Opens a new watch if the leases have changed, and then returns the slots that it covers.
    pub fn rewatch(
        &mut self,
        pods: &dyn Pods,
        namespace: Option<&str>,
        database: &str,
    ) -> Option<BTreeSet<Slot>> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        let slots: BTreeSet<_> = self.leases.slots().collect();
        let filter = PodFilter {
            namespace: namespace.map(Into::into),
            database: database.into(),
            slots: slots.clone(),
        };
        let (mut watch, (sender, sightings)) = (pods.watch(filter), mpsc::channel(BACKLOG));
        // In a task of its own, so that events gather while the main loop is busy.
        let task = tokio::spawn(async move {
            while let Some(event) = watch.next().await
                && sender.send(event).await.is_ok()
            {}
        });
        self.watch = Some((sightings, AbortOnDropHandle::new(task)));
        Some(slots)
    }

    /// Waits for at least one event of the watch. Cancelling it loses none.
    pub async fn sightings(&mut self) -> Vec<Watched<PodView>> {
        let mut events = Vec::new();
        match &mut self.watch {
            Some((sightings, _)) => _ = sightings.recv_many(&mut events, BACKLOG).await,
            None => std::future::pending().await,
        }
        assert!(!events.is_empty(), "the watch on pods has ended");
        events
    }

    /// The events that have arrived already.
    pub fn arrived(&mut self) -> Vec<Watched<PodView>> {
        std::iter::from_fn(|| self.watch.as_mut()?.0.try_recv().ok()).take(BACKLOG).collect()
    }
}
