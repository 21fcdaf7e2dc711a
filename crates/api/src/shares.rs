//! A limit of which each caller can take only a part, so that one caller's requests queue behind each
//! other and not in front of everybody's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Shares {
    total: Arc<Semaphore>,
    each: u32,
    callers: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// Given back when dropped.
pub struct Share {
    _permits: [OwnedSemaphorePermit; 2],
}

impl Shares {
    pub fn new(total: u32, each: u32) -> Self {
        Self { total: Arc::new(Semaphore::new(total as usize)), each, callers: Mutex::default() }
    }

    /// Waits its turn. More than a caller's part counts as all of that.
    pub async fn take(&self, caller: &str, amount: usize) -> Share {
        const OPEN: &str = "nothing closes the semaphores";
        let amount = amount.min(self.each as usize) as u32;
        let own = self.part_of(caller).acquire_many_owned(amount).await.expect(OPEN);
        Share { _permits: [own, self.total.clone().acquire_many_owned(amount).await.expect(OPEN)] }
    }

    pub fn try_take(&self, caller: &str, amount: u32) -> Option<Share> {
        let own = self.part_of(caller).try_acquire_many_owned(amount).ok()?;
        Some(Share { _permits: [own, self.total.clone().try_acquire_many_owned(amount).ok()?] })
    }

    fn part_of(&self, caller: &str) -> Arc<Semaphore> {
        let mut callers = self.callers.lock().unwrap_or_else(PoisonError::into_inner);
        callers.get(caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            let part = Arc::new(Semaphore::new(self.each as usize));
            callers.retain(|_, part| part.strong_count() > 0);
            callers.insert(caller.into(), Arc::downgrade(&part));
            part
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_caller_who_has_taken_their_part_holds_up_no_other() {
        let shares = Shares::new(3, 2);
        let first = shares.take("greedy", 100).await;
        let mut second = Box::pin(shares.take("greedy", 1));
        assert!((&mut second).now_or_never().is_none());
        let other = shares.try_take("other", 1);
        assert!(other.is_some() && shares.try_take("third", 1).is_none());
        drop(first);
        second.await;
    }
}
