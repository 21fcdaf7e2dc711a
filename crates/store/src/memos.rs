//! The entries of memoization caches that have outgrown their ConfigMaps.

use crate::sql::sql;
use crate::{Result, Store};

/// The ConfigMap that a cache's entries belong to. Another of the same name has another UID, and so none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cache {
    pub uid: String,
    pub namespace: String,
    pub name: String,
}

/// The entries of memoization caches.
#[derive(Clone, Copy, Debug)]
pub struct Memos<'a> {
    pub(crate) store: &'a Store,
}

impl Memos<'_> {
    pub async fn get(self, cache: &Cache, key: &str) -> Result<Option<Vec<u8>>> {
        let query = sql("SELECT entry FROM memos WHERE cache = $1 AND key = $2").bind(&cache.uid).bind(key);
        query.optional(self.store).await?.map(|row| row.get(0)).transpose()
    }

    pub async fn put(self, cache: &Cache, key: &str, entry: &[u8]) -> Result<()> {
        let mut tx = self.store.begin().await?;
        let list =
            sql("INSERT INTO caches (uid, namespace, name) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        list.bind(&cache.uid).bind(&cache.namespace).bind(&cache.name).run(&mut tx).await?;
        let put = sql("INSERT INTO memos (cache, key, entry) VALUES ($1, $2, $3)
             ON CONFLICT (cache, key) DO UPDATE SET entry = excluded.entry");
        put.bind(&cache.uid).bind(key).bind(entry).run(&mut tx).await?;
        tx.commit().await
    }

    /// Those that have entries here.
    pub async fn caches(self) -> Result<Vec<Cache>> {
        let rows = sql("SELECT uid, namespace, name FROM caches").all(self.store).await?;
        rows.iter()
            .map(|row| Ok(Cache { uid: row.get(0)?, namespace: row.get(1)?, name: row.get(2)? }))
            .collect()
    }

    /// Deletes at most `limit` entries of a cache whose ConfigMap is gone. True if none was left.
    pub async fn purge_cache(self, cache: &Cache, limit: usize) -> Result<bool> {
        let delete = sql(
            "DELETE FROM memos WHERE (cache, key) IN (SELECT cache, key FROM memos WHERE cache = $1 LIMIT $2)",
        );
        if delete.bind(&cache.uid).bind(limit).run(self.store).await? == limit as u64 {
            return Ok(false);
        }
        sql("DELETE FROM caches WHERE uid = $1").bind(&cache.uid).run(self.store).await.map(|_| true)
    }
}
