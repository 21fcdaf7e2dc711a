//! The workers: their sessions, and the shell around [`Placement`].

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use tiphys_model::{Epoch, Slot, Time};
use tiphys_proto::v1::down::Message;
use tiphys_proto::v1::{Assignment, Down, Lease, Recall, ShardMail, Wake};
use tiphys_store::{Leader, SlotOwner, Store};
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::decide::{Layout, Moves, Placement};
use crate::metrics;
use crate::mutex::lock;
use crate::trouble::{RETRY_PAUSE, Reporter};

/// How late a lapsed lease may be noticed.
const TICK: Duration = Duration::from_millis(200);
/// Messages to a worker that does not read them. More are dropped: it polls the database too.
const BACKLOG: usize = 1024;

/// Tells a worker's sessions apart, since its next may begin before its last is seen to end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SessionId(u64);

type Downstream = Result<Down, Status>;

pub(crate) struct Fleet {
    placement: Mutex<Placement>,
    sessions: DashMap<String, (SessionId, mpsc::Sender<Downstream>)>,
    last_session: AtomicU64,
    /// By slot, as the mailbox last counted them.
    loads: Mutex<Vec<u64>>,
    changed: Notify,
    lease: Duration,
    began: Instant,
}

impl Fleet {
    pub fn new(lease: Duration, slots: Vec<SlotOwner>) -> Self {
        Self {
            placement: Mutex::new(Placement::new(Time(0), lease, slots)),
            sessions: DashMap::new(),
            last_session: AtomicU64::new(0),
            loads: Mutex::default(),
            changed: Notify::new(),
            lease,
            began: Instant::now(),
        }
    }

    /// Leases run on the monotonic clock, so that a step of the wall clock fences nobody.
    fn now(&self) -> Time {
        Time(0) + self.began.elapsed()
    }

    pub fn join(&self, worker: &str) -> (SessionId, mpsc::Receiver<Downstream>) {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let session = SessionId(self.last_session.fetch_add(1, Ordering::Relaxed));
        let mut placement = lock(&self.placement);
        self.sessions.insert(worker.into(), (session, sender));
        placement.heard(self.now(), worker);
        self.assign(&placement, worker);
        self.changed.notify_one();
        (session, receiver)
    }

    pub fn part(&self, worker: &str, session: SessionId) {
        let mut placement = lock(&self.placement);
        if self.sessions.remove_if(worker, |_, (current, _)| *current == session).is_some() {
            placement.disconnected(worker);
        }
    }

    pub fn heard(&self, worker: &str) {
        lock(&self.placement).heard(self.now(), worker);
    }

    pub fn leaving(&self, worker: &str) {
        lock(&self.placement).leaving(worker);
        self.changed.notify_one();
    }

    pub fn handed_back(&self, worker: &str, leases: impl Iterator<Item = (Slot, Epoch)>) {
        let mut placement = lock(&self.placement);
        leases.for_each(|(slot, epoch)| placement.handed_back(worker, slot, epoch));
        self.changed.notify_one();
    }

    pub fn excuse_all(&self) {
        lock(&self.placement).excuse_all(self.now());
    }

    pub fn layout(&self) -> Layout {
        lock(&self.placement).layout(self.now())
    }

    pub fn set_loads(&self, loads: &[u64]) {
        loads.clone_into(&mut lock(&self.loads));
    }

    /// Tells the owners of these shards that they have mail.
    pub fn wake(&self, mail: impl IntoIterator<Item = ShardMail>) {
        let placement = lock(&self.placement);
        let mut by_worker = BTreeMap::<&str, Vec<ShardMail>>::new();
        for hint in mail {
            if let Some(owner) = hint.parts().and_then(|(_, slot)| placement.owner(slot)) {
                by_worker.entry(owner).or_default().push(hint);
            }
        }
        for (worker, shards) in by_worker {
            // Well under gRPC's limit on a message, however many shards an offer made.
            for shards in shards.chunks(10_000) {
                self.send(worker, Message::Wake(Wake { shards: shards.to_vec() }));
            }
        }
    }

    /// The connected workers, the slots that nobody is known to work on, and the owner of each slot.
    pub fn counts(&self) -> (usize, usize, Vec<Option<String>>) {
        let placement = lock(&self.placement);
        let owners = placement.slots().map(|slot| slot.owner.clone()).collect();
        (self.sessions.len(), placement.unowned(self.now()), owners)
    }

    /// Under the lock on `placement`, so that assignments leave in the order in which they were made.
    fn assign(&self, placement: &Placement, worker: &str) {
        let theirs = placement.slots().filter(|slot| slot.owner.as_deref() == Some(worker));
        let slots = theirs.map(|slot| Lease::new(slot.slot, slot.epoch)).collect();
        self.send(worker, Message::Assignment(Assignment { slots }));
    }

    fn assign_all(&self, change: impl FnOnce(&mut Placement)) {
        let mut placement = lock(&self.placement);
        change(&mut placement);
        let workers: Vec<String> = self.sessions.iter().map(|session| session.key().clone()).collect();
        workers.iter().for_each(|worker| self.assign(&placement, worker));
    }

    fn recall(&self, recalls: Vec<SlotOwner>) {
        let mut by_worker = BTreeMap::<String, Vec<Lease>>::new();
        for SlotOwner { slot, owner, epoch } in recalls {
            by_worker.entry(owner.unwrap_or_default()).or_default().push(Lease::new(slot, epoch));
        }
        by_worker
            .into_iter()
            .for_each(|(worker, slots)| self.send(&worker, Message::Recall(Recall { slots })));
    }

    fn send(&self, worker: &str, message: Message) {
        if let Some(session) = self.sessions.get(worker) {
            let _ = session.1.try_send(Ok(message.into()));
        }
    }
}

/// Moves slots, for as long as the term lasts.
pub(crate) async fn place(fleet: Arc<Fleet>, store: Store, leader: Leader, reporter: Reporter) {
    let mut last_pass = Instant::now();
    loop {
        // We were paused or stuck ourselves, and the workers' beats may be waiting to be read.
        if std::mem::replace(&mut last_pass, Instant::now()).elapsed() > fleet.lease / 2 {
            fleet.excuse_all();
        }
        let loads = lock(&fleet.loads).clone();
        let Moves { moves, recalls } = lock(&fleet.placement).plan(fleet.now(), &loads);
        fleet.recall(recalls);
        if !moves.is_empty() {
            commit(&fleet, &store, &leader, &reporter, &moves).await;
        }
        let _ = timeout(TICK, fleet.changed.notified()).await;
    }
}

async fn commit(fleet: &Fleet, store: &Store, leader: &Leader, reporter: &Reporter, moves: &[SlotOwner]) {
    let mut trouble = match leader.move_slots(moves).await {
        Ok(()) => {
            tracing::info!(slots = moves.len(), "moved slots");
            metrics::slots_moved(moves.len());
            return fleet.assign_all(|placement| placement.moved(moves));
        }
        Err(error) => error,
    };
    loop {
        reporter.report("moving slots", trouble);
        sleep(RETRY_PAUSE).await;
        match store.leases().slot_owners().await {
            Ok(slots) => return fleet.assign_all(|placement| placement.reload(fleet.now(), slots)),
            Err(error) => trouble = error,
        }
    }
}
