//! The coordinator's shell, around the real mailbox and placement.

use std::time::Duration;

use tiphys_coordinator::decide::{Mailbox, Order, Placement};
use tiphys_model::ShardId;
use tiphys_store::SlotLease;

use crate::db::SLOTS;
use crate::sim::Sim;

pub const LEASE: Duration = Duration::from_secs(10);

pub struct Leader {
    mailbox: Mailbox,
    pub placement: Placement,
}

impl Sim {
    pub(crate) fn elect_leader(&mut self) {
        self.db.mark_letters();
        let placement = Placement::new(self.now, LEASE, self.db.slots.clone());
        self.leader = Some(Leader { mailbox: Mailbox::load(self.db.snapshot(), SLOTS), placement });
    }

    pub(crate) fn leader_tick(&mut self) {
        self.after(Duration::from_secs(1), Self::leader_tick);
        self.move_slots();
        self.read_mail();
    }

    pub(crate) fn move_slots(&mut self) {
        let (now, down) = (self.now, self.is_database_down());
        let Some(Leader { mailbox, placement }) = &mut self.leader else { return };
        if down {
            return placement.excuse_all(now);
        }
        let plan = placement.plan(now, mailbox.loads());
        placement.moved(&plan.moves);
        for moved in plan.moves {
            let index = usize::from(moved.slot.0);
            self.db.move_slot(moved);
            self.tell_owner(index, Self::poll_store);
        }
        for recalled in plan.recalls {
            let lease = SlotLease { slot: recalled.slot, epoch: recalled.epoch };
            self.tell_owner(usize::from(lease.slot.0), move |sim, worker| sim.give_up(worker, lease));
        }
    }

    /// Users' orders are kept until a batch that has them has landed, as their objects are.
    pub(crate) fn order(&mut self, order: Order) {
        self.orders.push(order);
        self.hint_leader();
    }

    pub(crate) fn hint_leader(&mut self) {
        self.send(Self::read_mail);
    }

    fn read_mail(&mut self) {
        let (now, down) = (self.now, self.is_database_down());
        let Some(Leader { mailbox, placement }) = self.leader.as_mut().filter(|_| !down) else { return };
        let sizes =
            mailbox.semaphores().filter_map(|(lock, known)| match self.semaphores.get(&lock.to_string()) {
                Some(&size) => (known != Some(size)).then(|| Order::Resize { lock: lock.clone(), size }),
                None => Some(Order::Deny { lock: lock.clone(), message: format!("{lock} does not exist") }),
            });
        let orders = self.orders.iter().cloned().chain(sizes).collect();
        let Ok(post) = self.db.inbound(&mailbox.held().collect::<Vec<_>>()) else {
            (self.leader, self.killed) = (None, self.killed + 1);
            return self.after(LEASE, Self::elect_leader);
        };
        let (read, more) = (post.letters.len(), post.more);
        let batch = mailbox.step(now, &placement.layout(now), post, orders);
        if more || batch.consumed.len() < read {
            self.hint_leader();
        }
        let (lands, is_known) = self.fate_of_write();
        if lands {
            self.orders.clear();
            batch.started.iter().for_each(|(run, ..)| self.checker.reopened(*run));
            self.db.apply(&batch);
            batch.finished.iter().for_each(|(run, _)| self.checker.passed_barrier(&self.db, *run));
        }
        match &mut self.leader {
            Some(leader) if !is_known => {
                self.db.acquit_letters();
                leader.mailbox = Mailbox::load(self.db.snapshot(), SLOTS);
            }
            _ => batch.letters.iter().for_each(|(shard, _)| self.hint_shard(*shard)),
        }
    }

    pub(crate) fn hint_shard(&mut self, shard: ShardId) {
        if let Some(slot) = self.db.shards.get(&shard).map(|shard| shard.open.slot) {
            self.tell_owner(usize::from(slot.0), move |sim, worker| sim.wake_shard(worker, shard, slot));
        }
    }

    fn tell_owner(&mut self, slot: usize, message: impl Fn(&mut Self, usize) + Clone + 'static) {
        let owner = self.db.slots[slot].owner.as_ref();
        if let Some(worker) = self.workers.iter().position(|worker| Some(&worker.name) == owner) {
            let life = self.workers[worker].life;
            self.send(move |sim| {
                if sim.now >= sim.workers[worker].cut_off_until {
                    sim.on_worker(worker, life, Duration::ZERO, message.clone());
                }
            });
        }
    }
}
