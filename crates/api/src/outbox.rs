//! Counts the bytes that wait for clients to read them. Past its budget, the client that has read nothing
//! for longest is disconnected.
//!
//! So a client may pause for as long as there is room, and nobody waits for one that has stopped.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use axum::body::Bytes;
use serde_json::Value;

use crate::metrics;
use crate::peer::Peer;

/// A shorter pause is the network's.
const STALLED: Duration = Duration::from_millis(100);
/// A smaller part is copied to join its neighbours, which saves a write. A larger one may be shared.
const JOINED_BYTES: usize = 16 << 10;

pub struct Outbox {
    budget: usize,
    bytes: Arc<AtomicUsize>,
    peers: Mutex<Vec<Weak<Peer>>>,
}

/// Bytes that count until this is dropped.
pub struct Charge {
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// `bytes`, which keep `guard` until their last copy has been sent or dropped.
pub fn guarded(bytes: impl AsRef<[u8]> + Send + 'static, guard: impl Send + 'static) -> Bytes {
    struct Guarded<B, G> {
        bytes: B,
        _guard: G,
    }

    impl<B: AsRef<[u8]>, G> AsRef<[u8]> for Guarded<B, G> {
        fn as_ref(&self) -> &[u8] {
            self.bytes.as_ref()
        }
    }

    Bytes::from_owner(Guarded { bytes, _guard: guard })
}

impl Outbox {
    pub fn new(budget: usize) -> Self {
        Self { budget, bytes: Arc::default(), peers: Mutex::default() }
    }

    /// Makes a client one of those that may be disconnected.
    pub fn serve(&self, peer: &Arc<Peer>) {
        let (mut peers, peer) =
            (self.peers.lock().unwrap_or_else(PoisonError::into_inner), Arc::downgrade(peer));
        peers.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&peer));
        peers.push(peer);
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let total = self.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if total > self.budget {
            self.disconnect_one(total);
        }
        Charge { bytes, total: self.bytes.clone() }
    }

    /// Counted once, however many clients share them.
    pub fn hold(&self, mut bytes: Vec<u8>) -> Bytes {
        bytes.shrink_to_fit();
        let charge = self.charge(bytes.len());
        guarded(bytes, charge)
    }

    pub fn json(&self, value: &Value) -> Bytes {
        self.hold(serde_json::to_vec(value).expect("a Value is JSON"))
    }

    /// The same text in few chunks. Each large part must be counted already.
    pub fn join(&self, parts: impl IntoIterator<Item = Bytes>) -> Vec<Bytes> {
        let (mut chunks, mut small) = (Vec::new(), Vec::new());
        for part in parts {
            if part.len() < JOINED_BYTES {
                small.extend_from_slice(&part);
            } else {
                chunks.extend((!small.is_empty()).then(|| self.hold(std::mem::take(&mut small))));
                chunks.push(part);
            }
        }
        chunks.extend((!small.is_empty()).then(|| self.hold(small)));
        chunks
    }

    fn disconnect_one(&self, total: usize) {
        let peers = self.peers.lock().unwrap_or_else(PoisonError::into_inner);
        let (closing, open): (Vec<_>, Vec<_>) =
            peers.iter().filter_map(Weak::upgrade).partition(|peer| peer.closed.is_cancelled());
        // A client's bytes are freed only when its task next runs, and that may be enough.
        if !closing.is_empty() && total <= 2 * self.budget {
            return;
        }
        let slowest =
            open.into_iter().map(|peer| (peer.stalled_for(), peer)).max_by_key(|(stalled, _)| *stalled);
        if let Some((stalled, peer)) = slowest.filter(|(stalled, _)| *stalled >= STALLED) {
            tracing::debug!(?stalled, "disconnecting a client that has stopped reading");
            metrics::disconnected();
            peer.closed.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::peer::Observed;

    #[tokio::test]
    async fn past_the_budget_only_the_client_that_has_stalled_longest_is_disconnected() {
        let outbox = Outbox::new(1000);
        let peers = [10, 10, 0].map(|unsent| {
            let (socket, _client) = tokio::io::duplex(1);
            let mut observed = Observed { socket, peer: Arc::default() };
            observed.write_all(&vec![0; unsent]).now_or_never();
            outbox.serve(&observed.peer);
            std::thread::sleep(STALLED);
            observed.peer
        });
        let closed = || peers.each_ref().map(|peer| peer.closed.is_cancelled());

        let shared = outbox.hold(vec![0; 600]);
        let copies = vec![shared; 100];
        drop(outbox.charge(400));
        assert_eq!(closed(), [false; 3]);
        drop(outbox.charge(401));
        assert_eq!(closed(), [true, false, false]);
        drop(copies);
        drop(outbox.charge(1000));
        assert_eq!(closed(), [true, false, false]);
        drop(outbox.charge(2000));
        assert_eq!(closed(), [true, false, false], "the first has yet to let go");
        (0..2).for_each(|_| drop(outbox.charge(2001)));
        assert_eq!(closed(), [true, true, false]);
    }
}
