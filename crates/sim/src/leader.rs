//! The coordinator's shell, around the real mailbox and placement.

use std::collections::BTreeMap;
use std::time::Duration;

use tiphys_coordinator::decide::{Mailbox, Order, Placement};
use tiphys_store::SlotLease;

use crate::database::SLOTS;
use crate::event::{Event, ToLeader, ToWorker};
use crate::world::World;

const LEASE: Duration = Duration::from_secs(10);

/// Whichever coordinator leads, if one does.
#[derive(Default)]
pub struct Leader {
    state: Option<LeaderState>,
    /// Users' orders are kept until a batch that has them has landed, as their objects are.
    orders: Vec<Order>,
    /// Sizes by Argo's name for the lock.
    semaphores: BTreeMap<String, u32>,
    deaths: u32,
}

/// What dies with a leader.
struct LeaderState {
    mailbox: Mailbox,
    placement: Placement,
}

impl Leader {
    pub fn handle(&mut self, world: &mut World, message: ToLeader) {
        match message {
            ToLeader::Elect => {
                world.database.mark_letters();
                let placement = Placement::new(world.now(), LEASE, world.database.slots().to_vec());
                self.state =
                    Some(LeaderState { mailbox: Mailbox::load(world.database.snapshot(), SLOTS), placement });
            }
            ToLeader::Tick => {
                world.after(Duration::from_secs(1), Event::Leader(ToLeader::Tick));
                self.move_slots(world);
                self.read_mail(world);
            }
            ToLeader::ReadMail => self.read_mail(world),
            ToLeader::Heartbeat { worker, given_up } => {
                if let Some(LeaderState { placement, .. }) = &mut self.state {
                    placement.heard(world.now(), &worker);
                    given_up.iter().for_each(|lease| placement.handed_back(&worker, lease.slot, lease.epoch));
                }
            }
        }
    }

    pub fn order(&mut self, world: &mut World, order: Order) {
        self.orders.push(order);
        world.notify_leader();
    }

    pub fn set_semaphore(&mut self, name: &str, size: u32) {
        self.semaphores.insert(name.into(), size);
    }

    pub fn kill(&mut self, world: &mut World, until_election: Duration) {
        self.state = None;
        world.after(until_election, Event::Leader(ToLeader::Elect));
    }

    /// How many leaders have died of a letter.
    pub fn deaths(&self) -> u32 {
        self.deaths
    }

    fn move_slots(&mut self, world: &mut World) {
        let Some(LeaderState { mailbox, placement }) = &mut self.state else { return };
        if world.is_database_down() {
            return placement.excuse_all(world.now());
        }
        let plan = placement.plan(world.now(), mailbox.loads());
        placement.moved(&plan.moves);
        for moved in plan.moves {
            let slot = moved.slot;
            world.database.move_slot(moved);
            world.tell_owner(slot, ToWorker::SlotAssigned);
        }
        for recalled in plan.recalls {
            let lease = SlotLease { slot: recalled.slot, epoch: recalled.epoch };
            world.tell_owner(lease.slot, ToWorker::SlotRecalled(lease));
        }
    }

    fn read_mail(&mut self, world: &mut World) {
        let now = world.now();
        let Some(LeaderState { mailbox, placement }) = &mut self.state else { return };
        if world.is_database_down() {
            return;
        }
        let sizes =
            mailbox.semaphores().filter_map(|(lock, known)| match self.semaphores.get(&lock.to_string()) {
                Some(&size) => (known != Some(size)).then(|| Order::Resize { lock: lock.clone(), size }),
                None => Some(Order::Deny { lock: lock.clone(), message: format!("{lock} does not exist") }),
            });
        let orders = self.orders.iter().cloned().chain(sizes).collect();
        let Ok(post) = world.database.inbound(&mailbox.held().collect::<Vec<_>>()) else {
            self.deaths += 1;
            return self.kill(world, LEASE);
        };
        let (read, more) = (post.letters.len(), post.more);
        let batch = mailbox.step(now, &placement.layout(now), post, orders);
        if more || batch.consumed.len() < read {
            world.notify_leader();
        }
        let fate = world.fate_of_write();
        if fate.lands {
            self.orders.clear();
            world.database.apply(&batch);
            world.checker.saw_batch(&world.database, &batch);
        }
        if fate.is_known {
            batch.letters.iter().for_each(|(shard, _)| world.notify_shard(*shard));
        } else {
            world.database.acquit_letters();
            *mailbox = Mailbox::load(world.database.snapshot(), SLOTS);
        }
    }
}
