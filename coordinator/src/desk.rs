//! The shell around [`Mailbox`]: it gathers letters and orders, lands each batch, and then sends hints.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tiphys_model::control::Batch;
use tiphys_model::{Lock, Time};
use tiphys_proto::v1::ShardMail;
use tiphys_store::SLOTS;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::decide::{LockCount, Mailbox, Order};
use crate::metrics;
use crate::term::{RETRY_PAUSE, Term, lock};
use crate::trouble::{Result, Trouble};
use crate::workflows::Urgency;

/// Finds the letters whose hints were lost.
const POLL: Duration = Duration::from_secs(1);
/// Both keep a batch's transaction short.
const LETTERS: usize = 1000;
const ORDERS: usize = 256;

/// Dropping the sender tells the caller that the order is in doubt.
pub(crate) type Orders = mpsc::Receiver<(Order, oneshot::Sender<()>)>;

pub(crate) struct Desk {
    orders: mpsc::Sender<(Order, oneshot::Sender<()>)>,
    bell: Notify,
    /// The semaphores in use, with the sizes that the ledger goes by.
    pub sizes: watch::Sender<BTreeMap<Lock, Option<u32>>>,
    /// As of the last poll.
    pub lock_counts: Mutex<Vec<LockCount>>,
}

impl Desk {
    pub fn new() -> (Self, Orders) {
        let (orders, receiver) = mpsc::channel(ORDERS);
        let sizes = watch::Sender::default();
        (Self { orders, bell: Notify::new(), sizes, lock_counts: Mutex::default() }, receiver)
    }

    /// Returns once the order is committed.
    pub async fn order(&self, order: Order) -> Result<()> {
        let (done, landed) = oneshot::channel();
        self.orders.send((order, done)).await.map_err(|_| Trouble::Desk)?;
        landed.await.map_err(|_| Trouble::Desk)
    }

    /// Says that there is mail.
    pub fn ring(&self) {
        self.bell.notify_one();
    }
}

pub(crate) async fn serve(term: Arc<Term>, mut orders: Orders) {
    let mut has_marked = false;
    loop {
        let Err(error) = serve_until_doubt(&term, &mut orders, &mut has_marked).await;
        term.complain("serving the mailbox", error);
        metrics::mailbox_reloaded();
        // Their callers read the database again, so that no order outlives an outage.
        while orders.try_recv().is_ok() {}
        sleep(RETRY_PAUSE).await;
    }
}

async fn serve_until_doubt(
    term: &Term,
    inbox: &mut Orders,
    has_marked: &mut bool,
) -> tiphys_store::Result<std::convert::Infallible> {
    // Once in a term. After that, what has failed was the database and not this process.
    match std::mem::replace(has_marked, true) {
        false => term.store.inbox().mark().await?,
        true => term.store.inbox().acquit().await?,
    }
    let mut mailbox = Mailbox::load(term.leader.control().load().await?, SLOTS);
    let mut poll = interval(POLL);
    poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let mut received = Vec::new();
        tokio::select! {
            () = term.desk.bell.notified() => {}
            _ = inbox.recv_many(&mut received, ORDERS) => {}
            _ = poll.tick() => *lock(&term.desk.lock_counts) = mailbox.lock_counts().collect(),
        }
        let began = Instant::now();
        let post = term.store.inbox().read(LETTERS, mailbox.held()).await?;
        let (read, more) = (post.letters.len(), post.more);
        received.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(ORDERS));
        let (orders, callers): (Vec<_>, Vec<_>) = received.into_iter().unzip();

        let batch = mailbox.step(Time::now(), &term.fleet.layout(), post, orders);
        if more || batch.consumed.len() < read {
            term.desk.ring();
        }
        for (shard, cause) in &batch.troubles {
            tracing::error!(%shard, cause, "cannot handle a letter");
        }
        if !batch.is_empty() {
            let finished = term.leader.control().land(&batch).await?;
            metrics::batch_landed(&batch, began.elapsed());
            hint(term, &mailbox, &batch);
            for (run, phase) in finished {
                tracing::debug!(%run, %phase, "passed the barrier");
                term.workflows.nudge_run(run, Urgency::Final);
            }
        }
        term.fleet.set_loads(mailbox.loads());
        term.desk.sizes.send_if_modified(|sizes| {
            let changed = !mailbox.semaphores().eq(sizes.iter().map(|(lock, size)| (lock, *size)));
            if changed {
                *sizes = mailbox.semaphores().map(|(lock, size)| (lock.clone(), size)).collect();
            }
            changed
        });
        for caller in callers {
            let _ = caller.send(());
        }
    }
}

fn hint(term: &Term, mailbox: &Mailbox, batch: &Batch) {
    let hints = batch.letters.iter().filter_map(|(shard, letter)| {
        Some((*shard, ShardMail::new(*shard, mailbox.slot_of(*shard)?, letter.into())))
    });
    term.fleet.wake(hints.collect::<BTreeMap<_, _>>().into_values());
}
