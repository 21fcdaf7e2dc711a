//! A limit on the engines' queries that are under way, at which runs take turns.

use std::sync::Arc;

use dashmap::DashMap;
use tiphys_model::RunId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// A run's queries first queue among themselves. So a small run waits for a few queries of each other
/// run, and not for the thousands of a loop whose pods have just ended.
pub struct QueryLimit {
    size: usize,
    all: Semaphore,
    by_run: DashMap<RunId, Arc<Semaphore>>,
}

impl QueryLimit {
    pub fn new(size: usize) -> Self {
        Self { size, all: Semaphore::new(size), by_run: DashMap::new() }
    }

    /// The query may go on for as long as it holds the result.
    pub async fn enter(&self, run: RunId) -> Option<(OwnedSemaphorePermit, SemaphorePermit<'_>)> {
        let own = self.by_run.entry(run).or_insert_with(|| Arc::new(Semaphore::new(self.size))).clone();
        Some((own.acquire_owned().await.ok()?, self.all.acquire().await.ok()?))
    }

    pub fn forget_unused(&self) {
        self.by_run.retain(|_, own| Arc::strong_count(own) > 1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_small_runs_query_does_not_wait_for_all_of_a_large_runs() {
        let (limit, served) = (QueryLimit::new(2), Mutex::new(Vec::new()));
        let query = async |run| {
            let _permits = limit.enter(RunId(run)).await;
            served.lock().unwrap().push(run);
            tokio::task::yield_now().await;
        };
        join_all([1; 20].into_iter().chain([2]).map(&query)).await;
        // It gets the first of the two permits that come back.
        assert!(served.lock().unwrap()[2..4].contains(&2), "{served:?}");
        limit.forget_unused();
        assert!(limit.by_run.is_empty());
    }
}
