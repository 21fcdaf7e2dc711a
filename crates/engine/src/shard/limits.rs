//! Which limits apply to a node, and the taking and freeing of its permits.
//!
//! A node takes its template's slot, then all its locks at once, then its pod's permits. Any other
//! order deadlocks.

use tiphys_lang::plan::{LockKind, LockSpec};
use tiphys_model::{Holds, Key, Lock, LockUse, Node, Path, SiteId, Summary, Wait};

use super::Shard;
use super::permits::Limit;
use super::vars::Vars;
use crate::names;

/// One of the permits that a node may hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hold {
    Slot,
    Locks,
    Parallelism,
    Unscheduled,
}

impl Hold {
    const ALL: [Self; 4] = [Self::Slot, Self::Locks, Self::Parallelism, Self::Unscheduled];

    fn flag(self, holds: &mut Holds) -> &mut bool {
        match self {
            Self::Slot => &mut holds.slot,
            Self::Locks => &mut holds.locks,
            Self::Parallelism => &mut holds.parallelism,
            Self::Unscheduled => &mut holds.unscheduled,
        }
    }

    fn is_held(self, node: &Node) -> bool {
        *self.flag(&mut node.holds.clone())
    }
}

impl Shard {
    /// The `parallelism` of the template in which `site` is written, for its call at `boundary`.
    pub(super) fn slot_limit(&self, site: SiteId, boundary: Option<Path>) -> Option<Limit> {
        let size = self.program.plan[self.program.plan[site].owner?].parallelism?;
        Some(Limit { key: Key::Template(boundary?), size: Some(size) })
    }

    pub(super) fn limit(&self, node: &Node, hold: Hold) -> Option<Limit> {
        match hold {
            Hold::Slot => self.slot_limit(node.site?, boundary_path(node)),
            Hold::Locks if node.data.locks.is_empty() => None,
            Hold::Locks => Some(Limit { key: Key::Locks(node.data.locks.clone()), size: None }),
            Hold::Parallelism => self.run_limit(Key::Parallelism),
            Hold::Unscheduled => self.run_limit(Key::Unscheduled),
        }
    }

    fn run_limit(&self, key: Key) -> Option<Limit> {
        let cap = self.program.spec.settings.unscheduled_cap;
        let size = match (&key, self.program.plan.parallelism) {
            (Key::Parallelism, parallelism) => parallelism,
            // A `parallelism` within the cap keeps it too.
            (_, parallelism) => parallelism.is_none_or(|size| size > cap).then_some(cap),
        };
        Some(Limit { key, size: Some(size?) })
    }

    /// The limit that must have room before a fan-out makes a node of its next item.
    pub(super) fn item_gate(&self, fanout: &Node) -> Limit {
        let mut limits = [Hold::Slot, Hold::Parallelism, Hold::Unscheduled].into_iter();
        limits.find_map(|hold| self.limit(fanout, hold)).expect("either parallelism or the cap applies")
    }

    /// The size of one of the run's own limits.
    pub(super) fn size_of(&self, key: &Key) -> Option<u32> {
        match key {
            Key::Locks(_) => None,
            Key::Template(path) => match self.tree.get(path) {
                Some(node) => self.program.plan[node.template?].parallelism,
                None => self.head.slots,
            },
            Key::Parallelism | Key::Unscheduled => self.run_limit(key.clone())?.size,
        }
    }

    /// Whether `limit` has room for the node that will be at `place`. If not, `waiter` is stepped
    /// again when it has. It stands for `count` nodes of `weight` pods each.
    pub(super) fn has_room(
        &mut self,
        limit: &Limit,
        waiter: &Path,
        place: &Path,
        count: u32,
        weight: u32,
    ) -> bool {
        let room = self.permits.is_available(limit, place);
        if !room {
            self.permits.enqueue(limit, waiter, place.clone(), limit.key.demand(count, weight));
            self.waits.set(waiter, limit.wait(), count);
        }
        room
    }

    /// Whether the node has the permit, or needs none. If not, it is stepped again when it can have it.
    pub(super) fn acquire(&mut self, path: &Path, hold: Hold) -> bool {
        let node = &self.tree[path];
        let Some(limit) = self.limit(node, hold).filter(|_| !hold.is_held(node)) else { return true };
        if !self.has_room(&limit, path, path, 1, 1) {
            return false;
        }
        self.permits.take(&limit);
        self.tree.update(path, |node| *hold.flag(&mut node.holds) = true);
        if hold == Hold::Locks {
            self.lock_holders.insert(path.clone());
            self.shorten_backlog(path);
        }
        true
    }

    /// A node waits for its locks or its read no more, so the loops above it may start another item.
    pub(super) fn shorten_backlog(&mut self, path: &Path) {
        let loops: Vec<_> = self.backlogged.extract_if(.., |fanout| path.starts_with(fanout)).collect();
        loops.iter().for_each(|fanout| self.wake(fanout));
    }

    pub(super) fn release(&mut self, path: &Path, hold: Hold) {
        let node = &self.tree[path];
        if let Some(limit) = hold.is_held(node).then(|| self.limit(node, hold)).flatten() {
            self.permits.give_back(&limit);
            self.tree.update(path, |node| *hold.flag(&mut node.holds) = false);
            if hold == Hold::Locks {
                self.lock_holders.remove(path);
            }
        }
    }

    /// Counts the permits that loaded nodes hold.
    pub(super) fn restore_holds(&mut self) {
        let held =
            |node| Hold::ALL.into_iter().filter(move |hold| hold.is_held(node)).map(move |hold| (node, hold));
        let limits: Vec<_> =
            self.tree.nodes().flat_map(held).filter_map(|(node, hold)| self.limit(node, hold)).collect();
        limits.iter().for_each(|limit| self.permits.take(limit));
        self.lock_holders =
            self.tree.nodes().filter(|node| node.holds.locks).map(|node| node.path.clone()).collect();
    }

    /// Hands the ledger every limit that the items of a fan-out will need in other shards.
    pub(super) fn share_limits(&mut self, fanout: &Node) {
        for hold in [Hold::Slot, Hold::Parallelism, Hold::Unscheduled] {
            if let Some(limit) = self.limit(fanout, hold) {
                self.permits.share(&limit);
            }
        }
    }

    /// Whether the node has all the locks that `specs` name.
    pub(super) fn lock(&mut self, path: &Path, specs: &[LockSpec]) -> Result<bool, String> {
        if specs.is_empty() {
            return Ok(true);
        }
        if self.tree[path].data.locks.is_empty() {
            let locks = resolve_locks(specs, &self.vars(path), self.program.namespace())?;
            self.tree.update_data(path, |data| data.locks = locks);
        }
        let held = self.acquire(path, Hold::Locks);
        if let Some(cause) =
            self.denied.get(&Key::Locks(self.tree[path].data.locks.clone())).filter(|_| !held)
        {
            return Err(cause.clone());
        }
        let waiting = self.tree[path].data.locks.iter().map(Lock::to_string).collect::<Vec<_>>().join(", ");
        self.set_message(path, &if held { String::new() } else { format!("Waiting for {waiting} lock.") });
        Ok(held)
    }

    pub(super) fn lock_uses(&self) -> Vec<LockUse> {
        let holders = self.lock_holders.iter().map(|path| (path, true));
        let waiters = self.waits.paths_under(Wait::Lock, &self.tree.top).map(|path| (path, false));
        let describe = |(path, held): (&Path, bool)| {
            let node = self.tree.get(path).filter(|node| !node.data.locks.is_empty())?;
            let node_id = (path.depth() > 0).then(|| names::node_id(self.program.name(), node));
            Some(LockUse { locks: node.data.locks.clone(), node_id, held })
        };
        holders.chain(waiters).filter_map(describe).take(Summary::LOCK_USES).collect()
    }
}

/// The path of the Steps or DAG node that encloses `node`. It may lie in another shard.
pub(super) fn boundary_path(node: &Node) -> Option<Path> {
    Some(node.path.prefix(node.lineage.boundary?.depth.into()))
}

fn resolve_locks(specs: &[LockSpec], vars: &Vars, home: &str) -> Result<Vec<Lock>, String> {
    // Kubernetes' longest name. It also bounds the ledger's keys.
    const MAX_NAME: usize = 253;
    let text = |text: &str| match vars.render(text)? {
        text if text.is_empty() || text.len() > MAX_NAME => {
            Err(format!("synchronization: a lock's name must have 1 to {MAX_NAME} bytes, not {}", text.len()))
        }
        text => Ok(text),
    };
    let resolve = |spec: &LockSpec| {
        let (namespace, name) = (text(spec.namespace.as_deref().unwrap_or(home))?, text(&spec.name)?);
        Ok(match &spec.kind {
            LockKind::Mutex => Lock::Mutex { namespace, name },
            LockKind::ConfigMap { key } => Lock::ConfigMap { namespace, name, key: text(key)? },
            LockKind::DatabaseMutex => Lock::DatabaseMutex { namespace, name },
            LockKind::DatabaseSemaphore => Lock::DatabaseSemaphore { namespace, name },
        })
    };
    let mut locks = specs.iter().map(resolve).collect::<Result<Vec<_>, String>>()?;
    locks.sort();
    locks.dedup();
    Ok(locks)
}
