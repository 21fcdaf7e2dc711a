//! All that outlives a process, and the unreliable ways in which a process reaches it.

use std::rc::Rc;
use std::time::Duration;

use tiphys_cluster::Error;
use tiphys_model::{Commit, RunId, ShardId, Slot, Time};
use tiphys_store::SlotLease;
use tiphys_worker::decide::{Call, Reply, Request};

use crate::checker::Checker;
use crate::clock::{Clock, Timers};
use crate::cluster::Cluster;
use crate::database::Database;
use crate::event::{Event, ToLeader, ToWorker};
use crate::network::{Network, RequestFate, WriteFate};
use crate::objects::Objects;

pub struct World {
    pub clock: Clock,
    pub events: Timers<Event>,
    pub network: Network,
    pub database: Database,
    pub cluster: Cluster,
    pub objects: Objects,
    pub checker: Checker,
}

impl World {
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.events.add(self.now() + delay, event);
    }

    pub fn latency(&mut self) -> Duration {
        self.network.latency(self.clock.now())
    }

    pub fn is_database_down(&self) -> bool {
        self.database.is_down(self.now())
    }

    pub fn notify_leader(&mut self) {
        for delay in self.network.deliveries(self.now()) {
            self.after(delay, Event::Leader(ToLeader::ReadMail));
        }
    }

    pub fn notify_of_commit(&mut self, run: RunId) {
        for delay in self.network.deliveries(self.now()) {
            self.after(delay, Event::Leader(ToLeader::Committed(run)));
        }
    }

    pub fn notify_shard(&mut self, shard: ShardId) {
        if let Some((run, slot)) = self.database.shard(shard).map(|shard| (shard.open.run, shard.open.slot)) {
            self.tell_owner(slot, ToWorker::HasMail(run, shard, slot));
        }
    }

    pub fn tell_owner(&mut self, slot: Slot, message: ToWorker) {
        let Some(owner) = self.database.slots()[usize::from(slot.0)].owner.clone() else { return };
        for delay in self.network.deliveries(self.now()) {
            self.after(delay, Event::Message(owner.clone(), message));
        }
    }

    pub fn fate_of_write(&mut self) -> WriteFate {
        if self.is_database_down() {
            return WriteFate { lands: false, is_known: false };
        }
        self.network.fate_of_write(self.now())
    }

    /// An engine's commit reaches the database.
    pub fn commit(&mut self, lease: SlotLease, commit: &Commit) -> Result<(), tiphys_store::Error> {
        let now = self.now();
        self.database.commit(now, lease, commit)?;
        self.checker.saw_commit(now, &self.database, commit);
        Ok(())
    }

    pub fn call_api_server(&mut self, request: &Rc<Request>) -> Reply {
        let now = self.now();
        match (self.network.fate_of_request(now), &request.call) {
            (RequestFate::Served, _) => return self.cluster.serve(now, request),
            (RequestFate::Throttled, _) | (_, Call::Get) => {
                return Err(Error::Unavailable("too many requests".into()));
            }
            (RequestFate::OverQuota, Call::Create(..)) => return Err(Error::Quota("exceeded quota".into())),
            (RequestFate::OverQuota | RequestFate::ReplyLost, _) => _ = self.cluster.serve(now, request),
            (RequestFate::ServedLate(delay), _) => self.after(delay, Event::LateRequest(request.clone())),
            (RequestFate::Lost, _) => {}
        }
        Err(Error::InDoubt("timed out".into()))
    }
}
