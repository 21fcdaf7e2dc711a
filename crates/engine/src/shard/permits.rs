//! A shard's side of the limits: who holds a permit, who waits for one, and what to tell the ledger.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_model::{Account, Key, Path, PermitChange, Wait};

/// A limit and its size. Only the ledger knows the size of locks.
#[derive(Clone, Debug)]
pub(super) struct Limit {
    pub key: Key,
    pub size: Option<u32>,
}

impl Limit {
    pub fn wait(&self) -> Wait {
        match self.key {
            Key::Template(_) => Wait::TemplateParallelism,
            Key::Locks(_) => Wait::Lock,
            Key::Parallelism => Wait::Parallelism,
            Key::Unscheduled => Wait::UnscheduledCap,
        }
    }
}

#[derive(Debug, Default)]
struct Pool {
    size: Option<u32>,
    used: u32,
    /// Permits of a shared limit that we hold and no node uses. The next commit returns them.
    spare: u32,
    /// The node to wake and how many it could use, by the path of the node that will get the permit.
    /// That order lets work under way finish before a loop starts another item.
    queue: BTreeMap<Path, (Path, u32)>,
    demand: i64,
    /// The account as the ledger has it, once it has read our mail.
    told: Account,
    close: bool,
}

#[derive(Debug)]
pub(super) struct Permits {
    pools: BTreeMap<Key, Pool>,
    /// The run's own limits that the ledger counts. It always counts locks.
    shared: BTreeSet<Key>,
    /// Pools that may have both a free permit and a waiter.
    stirred: BTreeSet<Key>,
    places: BTreeMap<Path, (Key, Path)>,
}

impl Permits {
    pub fn new(shared: BTreeSet<Key>, accounts: &[(Key, Account)]) -> Self {
        let pools = accounts.iter().map(|(key, told)| (key.clone(), Pool { told: *told, ..Pool::default() }));
        Self { pools: pools.collect(), shared, stirred: BTreeSet::new(), places: BTreeMap::new() }
    }

    fn is_shared(&self, key: &Key) -> bool {
        matches!(key, Key::Locks(_)) || self.shared.contains(key)
    }

    fn pool(&mut self, limit: &Limit) -> &mut Pool {
        let pool = self.pools.entry(limit.key.clone()).or_default();
        pool.size = limit.size;
        pool
    }

    fn has_free(&self, key: &Key, pool: &Pool) -> bool {
        if self.is_shared(key) { pool.spare > 0 } else { pool.size.is_some_and(|size| pool.used < size) }
    }

    /// Whether the node at `place` could have a permit now, without passing an earlier one.
    pub fn is_available(&mut self, limit: &Limit, place: &Path) -> bool {
        let first = self.pool(limit).queue.keys().next().is_none_or(|first| first >= place);
        first && self.has_free(&limit.key, &self.pools[&limit.key])
    }

    /// Counts a permit as used: one that is available, or one that a loaded node holds.
    pub fn take(&mut self, limit: &Limit) {
        let pool = self.pool(limit);
        pool.used += 1;
        pool.spare = pool.spare.saturating_sub(1);
    }

    pub fn give_back(&mut self, limit: &Limit) {
        // A lock goes back to the ledger even if we want it again, since others may be ahead of us.
        let keep = self.shared.contains(&limit.key);
        let pool = self.pool(limit);
        pool.used = pool.used.saturating_sub(1);
        pool.spare += u32::from(keep);
        self.stir(&limit.key);
    }

    pub fn enqueue(&mut self, limit: &Limit, waiter: &Path, place: Path, demand: u32) {
        self.dequeue(waiter);
        let pool = self.pool(limit);
        pool.demand += i64::from(demand);
        pool.queue.insert(place.clone(), (waiter.clone(), demand));
        self.places.insert(waiter.clone(), (limit.key.clone(), place));
    }

    pub fn dequeue(&mut self, waiter: &Path) {
        let Some((key, place)) = self.places.remove(waiter) else { return };
        if let Some(pool) = self.pools.get_mut(&key) {
            pool.demand -= pool.queue.remove(&place).map_or(0, |(_, demand)| i64::from(demand));
            self.stir(&key);
        }
    }

    pub fn waiters(&self, key: &Key) -> Vec<Path> {
        self.pools
            .get(key)
            .into_iter()
            .flat_map(|pool| pool.queue.values())
            .map(|(waiter, _)| waiter.clone())
            .collect()
    }

    fn stir(&mut self, key: &Key) {
        if !self.stirred.contains(key) {
            self.stirred.insert(key.clone());
        }
    }

    /// The next node to step because the permit that it waits for is free.
    pub fn next_served(&mut self) -> Option<Path> {
        while let Some(key) = self.stirred.first() {
            let pool = self.pools.get(key).filter(|pool| self.has_free(key, pool));
            if let Some((waiter, _)) = pool.and_then(|pool| pool.queue.values().next()) {
                return Some(waiter.clone());
            }
            self.stirred.pop_first();
        }
        None
    }

    pub fn grant(&mut self, key: Key, count: u32) {
        self.stir(&key);
        let pool = self.pools.entry(key).or_default();
        pool.spare += count;
        pool.told.wanted -= i64::from(count);
        pool.told.held += i64::from(count);
    }

    /// Hands a limit to the ledger, with the permits that are in use.
    pub fn share(&mut self, limit: &Limit) {
        self.shared.insert(limit.key.clone());
    }

    /// Takes a limit back once nothing under it is left.
    pub fn unshare(&mut self, key: &Key) {
        if self.shared.remove(key) {
            self.stirred.remove(key);
        }
    }

    /// Tells the ledger to grant no more of a limit.
    pub fn close(&mut self, limit: &Limit) {
        let shared = self.is_shared(&limit.key);
        self.pool(limit).close |= shared;
    }

    /// Returns the spare permits, and says what the ledger must learn. A limit that no node has
    /// named since the load comes without its size.
    pub fn settle(&mut self) -> Vec<PermitChange> {
        let mut changes = Vec::new();
        for (key, pool) in &mut self.pools {
            let shared = matches!(key, Key::Locks(_)) || self.shared.contains(key);
            let now = if shared {
                Account { wanted: pool.demand, held: pool.used.into() }
            } else {
                Account::default()
            };
            if now != pool.told || pool.close {
                changes.push(PermitChange {
                    key: key.clone(),
                    limit: pool.size,
                    wanted: now.wanted - pool.told.wanted,
                    held: now.held - pool.told.held,
                    close: pool.close,
                });
            }
            (pool.told, pool.spare, pool.close) = (now, 0, false);
        }
        self.pools.retain(|_, pool| pool.used > 0 || !pool.queue.is_empty());
        changes
    }

    /// Forgets every account, as the ledger does when the shard seals.
    pub fn void(&mut self) {
        self.pools.clear();
    }

    pub fn shared(&self) -> BTreeSet<Key> {
        self.shared.clone()
    }

    pub fn accounts(&self) -> Vec<(Key, Account)> {
        let open = self.pools.iter().filter(|(_, pool)| pool.told != Account::default());
        open.map(|(key, pool)| (key.clone(), pool.told)).collect()
    }
}
