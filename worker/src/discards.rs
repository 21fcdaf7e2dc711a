//! Keeps a bounded number of due discards with the driver, and their rows in step with what it did.

use std::collections::HashMap;
use std::time::Duration;

use tiphys_model::Slot;
use tiphys_store::{DueDiscard, Result, Store};

/// The most that the driver has at once. The next page is read when half are done.
const PAGE: usize = 512;
const RETRY_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Discards {
    /// By UID, those that the driver has.
    ordered: HashMap<String, Slot>,
    deleted: Vec<String>,
    failed: Vec<String>,
    /// More may be due.
    stale: bool,
    /// The last read filled its page.
    backlog: bool,
    refreshing: bool,
}

/// Writes what has become of the last discards, and reads the next.
pub struct Refresh {
    deleted: Vec<String>,
    failed: Vec<String>,
}

impl Refresh {
    /// If it fails, the pods are deleted again, which is harmless.
    pub async fn run(self, store: &Store, slots: &[Slot]) -> Result<Vec<DueDiscard>> {
        store.hosting().forget_discards(&self.deleted).await?;
        store.hosting().postpone_discards(&self.failed, RETRY_AFTER).await?;
        store.hosting().due_discards(slots, PAGE).await
    }
}

impl Discards {
    pub fn check_soon(&mut self) {
        self.stale = true;
    }

    pub fn handle_done(&mut self, uid: String, succeeded: bool) {
        self.ordered.remove(&uid);
        if succeeded { &mut self.deleted } else { &mut self.failed }.push(uid);
    }

    pub fn drop_slot(&mut self, slot: Slot) {
        self.ordered.retain(|_, ordered| *ordered != slot);
    }

    pub fn poll_refresh(&mut self) -> Option<Refresh> {
        if self.refreshing || !(self.stale || self.backlog && self.ordered.len() <= PAGE / 2) {
            return None;
        }
        (self.refreshing, self.stale) = (true, false);
        Some(Refresh { deleted: std::mem::take(&mut self.deleted), failed: std::mem::take(&mut self.failed) })
    }

    /// Returns those to give to the driver.
    pub fn handle_refreshed(
        &mut self,
        mut due: Vec<DueDiscard>,
        owned: impl Fn(Slot) -> bool,
    ) -> Vec<DueDiscard> {
        (self.refreshing, self.backlog) = (false, due.len() == PAGE);
        due.retain(|DueDiscard { slot, pod, .. }| {
            let done = self.deleted.contains(&pod.uid) || self.failed.contains(&pod.uid);
            owned(*slot) && !done && self.ordered.insert(pod.uid.clone(), *slot).is_none()
        });
        due
    }
}
