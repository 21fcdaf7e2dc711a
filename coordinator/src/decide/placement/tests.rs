use super::*;

const LEASE: Duration = Duration::from_secs(10);

struct Fleet {
    placement: Placement,
    loads: Vec<u64>,
}

impl Fleet {
    fn new(owner: Option<&str>) -> Self {
        let slot = |slot| SlotOwner { slot: Slot(slot), owner: owner.map(Into::into), epoch: Epoch(0) };
        Self { placement: Placement::new(Time(0), LEASE, (0..12).map(slot).collect()), loads: vec![0; 12] }
    }

    /// Hears `workers`, who hand back whatever is recalled. Returns how many slots moved.
    fn settle(&mut self, seconds: i64, workers: &[&str]) -> usize {
        let now = Time::from_secs(seconds);
        workers.iter().for_each(|worker| self.placement.heard(now, worker));
        let mut moved = 0;
        loop {
            let plan = self.placement.plan(now, &self.loads);
            if plan == Moves::default() {
                return moved;
            }
            for recall in plan.recalls {
                self.placement.handed_back(&recall.owner.unwrap(), recall.slot, recall.epoch);
            }
            moved += plan.moves.len();
            self.placement.moved(&plan.moves);
        }
    }

    /// The worker's number of slots, and its load.
    fn share(&self, worker: &str) -> (usize, u64) {
        let theirs = || self.placement.slots().filter(|slot| slot.owner.as_deref() == Some(worker));
        (theirs().count(), theirs().map(|slot| self.loads[usize::from(slot.slot.0)]).sum())
    }
}

#[test]
fn a_first_start_waits_for_nothing() {
    let mut fleet = Fleet::new(None);
    assert_eq!(fleet.settle(0, &["a", "b"]), 12);
    assert_eq!([fleet.share("a").0, fleet.share("b").0], [6, 6]);
}

#[test]
fn a_new_leader_gives_the_owners_one_lease_to_find_it() {
    let mut fleet = Fleet::new(Some("old"));
    assert_eq!(fleet.settle(9, &["new"]), 0);
    assert_eq!(fleet.settle(10, &["new"]), 12);
}

#[test]
fn a_worker_that_joins_takes_its_share_of_the_load_and_of_the_slots() {
    let mut fleet = Fleet::new(None);
    fleet.settle(0, &["a"]);
    fleet.loads[..6].fill(500);
    assert_eq!(fleet.settle(1, &["a", "b", "c"]), 8);
    assert_eq!(["a", "b", "c"].map(|worker| fleet.share(worker)), [(4, 1000); 3]);
}

#[test]
fn a_silent_worker_gets_nothing_new_and_loses_its_slots_after_its_lease() {
    let mut fleet = Fleet::new(None);
    fleet.settle(0, &["a", "b"]);
    assert_eq!(fleet.settle(9, &["a"]), 0);
    assert_eq!(fleet.placement.layout(Time::from_secs(9)).workers.len(), 1);
    assert_eq!(fleet.placement.unowned(Time::from_secs(9)), 6);
    assert_eq!(fleet.settle(10, &["a"]), 6);
    assert_eq!(fleet.share("a").0, 12);
}

#[test]
fn nothing_moves_for_one_lease_after_an_outage() {
    let mut fleet = Fleet::new(None);
    fleet.settle(0, &["a", "b"]);
    fleet.placement.excuse_all(Time::from_secs(600));
    assert_eq!(fleet.settle(609, &["a"]), 0);
    assert_eq!(fleet.settle(610, &["a"]), 6);
}

#[test]
fn a_leaving_workers_slots_move_at_once() {
    let mut fleet = Fleet::new(None);
    fleet.settle(0, &["a", "b"]);
    fleet.placement.leaving("b");
    assert_eq!(fleet.settle(0, &["a", "b"]), 6);
    fleet.placement.leaving("a");
    fleet.settle(0, &[]);
    assert!(fleet.placement.slots().all(|slot| slot.owner.is_none()));
}

#[test]
fn a_worker_that_ignores_a_recall_is_fenced() {
    let mut fleet = Fleet::new(None);
    fleet.settle(0, &["a"]);
    fleet.placement.heard(Time(0), "b");
    let plan = fleet.placement.plan(Time(0), &[]);
    assert_eq!((plan.recalls.len(), plan.moves.len()), (6, 0));
    assert_eq!(fleet.settle(1, &["a", "b"]), 0);
    assert_eq!(fleet.settle(2, &["a", "b"]), 6);
}

#[test]
fn a_slot_that_is_handed_back_unasked_gets_a_new_epoch() {
    let mut fleet = Fleet::new(None);
    fleet.settle(0, &["a"]);
    fleet.placement.handed_back("a", Slot(3), Epoch(0));
    assert_eq!(fleet.settle(0, &["a"]), 0, "that was an earlier lease");
    fleet.placement.handed_back("a", Slot(3), Epoch(1));
    assert_eq!(fleet.settle(0, &["a"]), 1);
}

#[test]
fn an_idle_worker_takes_over_large_load_but_not_small() {
    let mut fleet = Fleet::new(Some("a"));
    fleet.settle(0, &["a", "b"]);
    let of_a = fleet.placement.slots().filter(|slot| slot.owner.as_deref() == Some("a"));
    let of_a: Vec<usize> = of_a.map(|slot| slot.slot.0.into()).collect();
    of_a.iter().for_each(|slot| fleet.loads[*slot] = 10);
    assert_eq!(fleet.settle(6, &["a", "b"]), 0);
    of_a.iter().for_each(|slot| fleet.loads[*slot] = 500);
    fleet.settle(7, &["a", "b"]);
    assert_eq!(fleet.share("b").1, 1500);
}
