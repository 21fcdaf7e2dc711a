//! The stream to the leader: finding it, staying connected, and heartbeats.
//!
//! Nothing depends on it but speed. A worker that is cut off keeps working until the database fences it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tiphys_model::Epoch;
use tiphys_proto::v1::coordinator_client::CoordinatorClient;
use tiphys_proto::v1::{Heartbeat, Hello, Leaving, Up, down, up};
use tiphys_store::Store;
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::backoff::backoff;
use crate::{Config, metrics};

/// How often the leader's row is read, while we have a leader and while we look for one.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const SEARCH_EVERY: Duration = Duration::from_millis(100);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// A database that has not answered for this long counts as out of reach.
const DATABASE_SILENCE: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Counted in failures to connect, which come about a second apart.
const FIRST_WARNING: u32 = 7;
const WARN_EVERY: u32 = 30;
/// Hints beyond this many are dropped, and the leader's slow poll makes up for them.
pub const BACKLOG: usize = 1024;

type Leader = Option<(Epoch, String)>;

pub struct Session {
    config: Config,
    store: Store,
    connected: AtomicBool,
    database_answered: Mutex<Instant>,
}

impl Session {
    pub fn new(config: Config, store: Store) -> Self {
        let (connected, database_answered) = (AtomicBool::new(false), Mutex::new(Instant::now()));
        Self { config, store, connected, database_answered }
    }

    /// Runs until `ups` is closed, and then tells the leader that we are leaving.
    pub async fn run(self, mut ups: mpsc::Receiver<up::Message>, downs: mpsc::Sender<down::Message>) {
        let (found, mut leader) = watch::channel::<Leader>(None);
        let talk = async {
            let mut failures = 0;
            while !ups.is_closed() {
                let target = leader.borrow_and_update().clone();
                if let Some((_, url)) = target {
                    let result = tokio::select! {
                        result = self.converse(&url, &mut ups, &downs) => result,
                        _ = leader.changed() => Err(Status::unavailable("another coordinator leads now")),
                    };
                    failures = if self.set_connected(false) { 1 } else { failures + 1 };
                    match result {
                        Ok(()) => return,
                        Err(status) if failures == 1 => {
                            tracing::info!(url, cause = status.message(), "no stream to the leader");
                        }
                        // Leaders come and go, so only a lasting failure is worth a warning.
                        Err(status) if failures % WARN_EVERY == FIRST_WARNING => {
                            tracing::warn!(url, cause = status.message(), "still no stream to the leader");
                        }
                        Err(_) => {}
                    }
                }
                _ = timeout(backoff(failures, LONGEST_PAUSE), leader.changed()).await;
            }
        };
        tokio::select! {
            () = talk => {}
            () = self.follow_leader(found) => {}
        }
    }

    /// Keeps the last leader that it knew of through an outage, since its stream may well be alive.
    async fn follow_leader(&self, found: watch::Sender<Leader>) {
        loop {
            let leader =
                timeout(CHECK_TIMEOUT, self.store.hosting().leader_address()).await.ok().and_then(Result::ok);
            let searching = leader.is_some() && !self.connected.load(Ordering::Relaxed);
            if let Some(leader) = leader {
                *self.database_answered.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
                if leader.is_some() && leader != *found.borrow() {
                    found.send_replace(leader);
                }
            }
            self.config.ready.store(self.reaches_database(), Ordering::Relaxed);
            sleep(if searching { SEARCH_EVERY } else { CHECK_EVERY }).await;
        }
    }

    async fn converse(
        &self,
        url: &str,
        ups: &mut mpsc::Receiver<up::Message>,
        downs: &mpsc::Sender<down::Message>,
    ) -> Result<(), Status> {
        let (sender, outbound) = mpsc::channel(BACKLOG);
        let send = |message: up::Message| _ = sender.try_send(Up::from(message));
        send(up::Message::Hello(Hello::new(&self.config.id)));
        let handshake = async {
            let endpoint = tiphys_proto::endpoint(url, self.config.leader_authority.as_deref());
            let channel = endpoint.map_err(unreachable)?.connect().await.map_err(unreachable)?;
            let request =
                tiphys_proto::authorized(ReceiverStream::new(outbound), &self.store.identity().secret)?;
            CoordinatorClient::new(channel).session(request).await
        };
        let response = timeout(HANDSHAKE_TIMEOUT, handshake).await;
        let mut inbound =
            response.map_err(|_| Status::unavailable("the leader does not answer"))??.into_inner();
        tracing::info!(url, worker = self.config.id, "connected to the leader");
        self.set_connected(true);

        let listen = async {
            while let Some(received) = inbound.message().await? {
                // One that this release does not know is empty.
                if let Some(message) = received.message {
                    _ = downs.send(message).await;
                }
            }
            Err(Status::unavailable("the leader closed the stream"))
        };
        tokio::pin!(listen);
        let mut heartbeats = interval(tiphys_proto::HEARTBEAT);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                ended = &mut listen => return ended,
                _ = heartbeats.tick() => {
                    send(up::Message::Heartbeat(Heartbeat { database_reachable: self.reaches_database() }));
                }
                message = ups.recv() => match message {
                    Some(message) => send(message),
                    None => break,
                },
            }
        }
        _ = sender.send(up::Message::Leaving(Leaving {}).into()).await;
        drop(sender);
        // The leader closes its half once it has read ours to the end.
        _ = listen.await;
        Ok(())
    }

    fn reaches_database(&self) -> bool {
        self.database_answered.lock().unwrap_or_else(PoisonError::into_inner).elapsed() < DATABASE_SILENCE
    }

    /// Returns what it was before.
    fn set_connected(&self, connected: bool) -> bool {
        metrics::connected(connected);
        self.connected.swap(connected, Ordering::Relaxed)
    }
}

/// The transport's own message says only "transport error".
fn unreachable(error: tonic::transport::Error) -> Status {
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Status::unavailable(chain.last().map(ToString::to_string).unwrap_or_default())
}
