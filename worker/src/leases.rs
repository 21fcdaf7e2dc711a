//! Which slots this worker believes it owns. The belief only saves work: the database does the fencing.

use std::collections::BTreeMap;

use tiphys_model::{Epoch, Slot};
use tiphys_store::SlotLease;

#[derive(Clone, Debug, Default)]
pub struct Leases {
    held: BTreeMap<Slot, Epoch>,
    /// The latest epoch that was handed back or fenced. News of it, or of an earlier one, is stale.
    spent: BTreeMap<Slot, Epoch>,
}

/// What news of a lease calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offered {
    Known,
    /// Start the slot afresh: at a later epoch, someone else may have had it in between.
    New,
    /// The leader counts on a lease that we gave up, so our hand-back was lost.
    Spent,
}

impl Leases {
    pub fn offer(&mut self, SlotLease { slot, epoch }: SlotLease) -> Offered {
        if self.held.get(&slot).is_some_and(|held| *held >= epoch) {
            Offered::Known
        } else if self.spent.get(&slot).is_some_and(|spent| *spent >= epoch) {
            Offered::Spent
        } else {
            self.held.insert(slot, epoch);
            Offered::New
        }
    }

    /// Gives up this lease and earlier ones for good. Returns whether one was held.
    pub fn spend(&mut self, SlotLease { slot, epoch }: SlotLease) -> bool {
        let spent = self.spent.entry(slot).or_insert(epoch);
        *spent = epoch.max(*spent);
        self.held.get(&slot).is_some_and(|held| *held <= epoch) && self.held.remove(&slot).is_some()
    }

    pub fn get(&self, slot: Slot) -> Option<SlotLease> {
        self.held.get(&slot).map(|&epoch| SlotLease { slot, epoch })
    }

    pub fn slots(&self) -> impl ExactSizeIterator<Item = Slot> {
        self.held.keys().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(epoch: i64) -> SlotLease {
        SlotLease { slot: Slot(1), epoch: Epoch(epoch) }
    }

    #[test]
    fn a_lease_that_was_given_up_is_never_taken_again() {
        let mut leases = Leases::default();
        assert_eq!(leases.offer(lease(2)), Offered::New);
        assert!(leases.spend(lease(2)));
        assert_eq!(leases.offer(lease(2)), Offered::Spent);
        assert_eq!(leases.offer(lease(3)), Offered::New);
    }

    #[test]
    fn stale_news_does_not_disturb_a_later_lease() {
        let mut leases = Leases::default();
        leases.offer(lease(5));
        assert_eq!(leases.offer(lease(4)), Offered::Known);
        assert!(!leases.spend(lease(4)));
        assert_eq!(leases.get(Slot(1)), Some(lease(5)));
    }
}
