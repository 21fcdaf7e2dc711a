//! `synchronization`: a node takes all its mutexes and semaphores at once, as one permit of the ledger's.

use tiphys_lang::plan::{LockKind, LockSpec};
use tiphys_model::{Lock, LockUse, Path, Summary, Wait};

use super::context::{Context, Step};
use super::parts::limits::Hold;
use super::vars::Vars;
use crate::error::Result;
use crate::{Error, names};

/// Kubernetes' longest name. It also bounds the ledger's keys.
const MAX_NAME: usize = 253;

/// Until the node has all the locks that `specs` name.
pub fn wait_for(cx: &mut Context, path: &Path, specs: &[LockSpec]) -> Step {
    if specs.is_empty() {
        return Ok(());
    }
    if cx.tree[path].data.locks.is_empty() {
        let locks = resolve(specs, &cx.vars(path).before_steps(), cx.program.namespace())?;
        cx.tree.update_data(path, |data| data.locks = locks);
    }
    let taken = cx.wait_for_permit(path, Hold::Locks);
    let node = &cx.tree[path];
    let message = if taken.is_ok() {
        String::new()
    } else if let Some(cause) = cx.limits.denial(node) {
        return Err(Error::Refused(cause.clone()).into());
    } else {
        format!(
            "Waiting for {} lock.",
            node.data.locks.iter().map(Lock::to_string).collect::<Vec<_>>().join(", ")
        )
    };
    cx.set_message(path, &message);
    taken
}

/// The first few holders and waiters, for the summary.
pub fn uses(cx: &Context) -> Vec<LockUse> {
    let holders = cx.limits.lock_holders().map(|path| (path, true));
    let waiters = cx.waits.paths_under(Wait::Lock, &cx.tree.top().path).map(|path| (path, false));
    let describe = |(path, held): (&Path, bool)| {
        let node = cx.tree.get(path).filter(|node| !node.data.locks.is_empty())?;
        let node_id = (path.depth() > 0).then(|| names::node_id(cx.program.name(), node));
        Some(LockUse { locks: node.data.locks.clone(), node_id, held })
    };
    holders.chain(waiters).filter_map(describe).take(Summary::LOCK_USES).collect()
}

fn resolve(specs: &[LockSpec], vars: &Vars, home: &str) -> Result<Vec<Lock>> {
    let text = |text: &str| match vars.render(text)? {
        text if text.is_empty() || text.len() > MAX_NAME => Err(Error::Invalid(format!(
            "synchronization: a lock's name must have 1 to {MAX_NAME} bytes, not {}",
            text.len()
        ))),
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
    let mut locks = specs.iter().map(resolve).collect::<Result<Vec<_>>>()?;
    locks.sort();
    locks.dedup();
    Ok(locks)
}
