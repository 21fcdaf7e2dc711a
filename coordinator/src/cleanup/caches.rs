//! Deleting the entries of memoization caches whose ConfigMaps are gone. Nothing can find them any more.

use std::sync::Arc;
use std::time::Duration;

use tiphys_cluster::{Error, Kind, Objects, found};
use tiphys_store::Store;

use crate::trouble::{Reporter, Result};

/// Each pass reads the ConfigMap of every large cache.
const PAUSE: Duration = Duration::from_secs(600);
const ROWS: usize = 1000;

pub(crate) async fn prune(store: Store, objects: Arc<dyn Objects>, reporter: Reporter) {
    loop {
        if let Err(trouble) = pass(&store, &*objects).await {
            reporter.report("pruning memoization caches", trouble);
        }
        tokio::time::sleep(PAUSE).await;
    }
}

async fn pass(store: &Store, objects: &dyn Objects) -> Result<()> {
    for cache in store.memos().caches().await? {
        let map = match found(objects.get(Kind::ConfigMap, &cache.namespace, &cache.name).await) {
            // A namespace that we may no longer read says nothing of the others.
            Err(Error::Rejected(_)) => continue,
            map => map?,
        };
        if map.is_none_or(|map| map["metadata"]["uid"] != cache.uid) {
            while !store.memos().purge_cache(&cache, ROWS).await? {}
        }
    }
    Ok(())
}
