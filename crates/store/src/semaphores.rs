//! The sizes of the semaphores that workflows name with `database.key`.

use crate::sql::sql;
use crate::{Result, Store};

/// The sizes of semaphores.
#[derive(Clone, Copy, Debug)]
pub struct Semaphores<'a> {
    pub(crate) store: &'a Store,
}

impl Semaphores<'_> {
    /// The size of a database semaphore, which operators set in the table `semaphores`.
    pub async fn size(self, namespace: &str, name: &str) -> Result<Option<i64>> {
        let query = sql("SELECT size FROM semaphores WHERE namespace = $1 AND name = $2");
        query.bind(namespace).bind(name).optional(self.store).await?.map(|row| row.get(0)).transpose()
    }

    /// `None` removes the size of the database semaphore.
    pub async fn set_size(self, namespace: &str, name: &str, size: Option<u32>) -> Result<()> {
        let named = |text| sql(text).bind(namespace).bind(name);
        let change = match size {
            None => named("DELETE FROM semaphores WHERE namespace = $1 AND name = $2"),
            Some(size) => named(
                "INSERT INTO semaphores (namespace, name, size) VALUES ($1, $2, $3)
                 ON CONFLICT (namespace, name) DO UPDATE SET size = excluded.size",
            )
            .bind(size),
        };
        change.run(self.store).await.map(drop)
    }
}
