//! Deleting the entries of memoization caches whose ConfigMaps are gone. Nothing can find them any more.

use std::sync::Arc;
use std::time::Duration;

use tiphys_cluster::{Error, Kind, found};

use crate::term::Term;
use crate::trouble::Result;

/// Each pass reads the ConfigMap of every large cache.
const PAUSE: Duration = Duration::from_secs(600);
const ROWS: usize = 1000;

pub(super) async fn prune(term: Arc<Term>) {
    loop {
        if let Err(trouble) = pass(&term).await {
            term.complain("pruning memoization caches", trouble);
        }
        tokio::time::sleep(PAUSE).await;
    }
}

async fn pass(term: &Term) -> Result<()> {
    for cache in term.store.memos().caches().await? {
        let map = match found(term.objects.get(Kind::ConfigMap, &cache.namespace, &cache.name).await) {
            // A namespace that we may no longer read says nothing of the others.
            Err(Error::Rejected(_)) => continue,
            map => map?,
        };
        if map.is_none_or(|map| map["metadata"]["uid"] != cache.uid) {
            while !term.store.memos().purge_cache(&cache, ROWS).await? {}
        }
    }
    Ok(())
}
