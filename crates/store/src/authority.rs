//! The certificate authority that all servers of one database share.

use crate::sql::sql;
use crate::{Result, Store};

/// A certificate and its key, as PEM. It has no `Debug`, to keep the key out of logs.
#[derive(Clone)]
pub struct Certified {
    pub certificate: String,
    pub key: String,
}

/// The certificate authority.
#[derive(Clone, Copy, Debug)]
pub struct Authority<'a> {
    pub(crate) store: &'a Store,
}

impl Authority<'_> {
    /// The stored authority. If there is none yet, `candidate` becomes it.
    pub async fn get_or_insert(self, candidate: &Certified) -> Result<Certified> {
        loop {
            // Read first, so that a server can start on a database that takes no writes.
            if let Some(row) = sql("SELECT certificate, key FROM authority").optional(self.store).await? {
                return Ok(Certified { certificate: row.get(0)?, key: row.get(1)? });
            }
            let insert =
                sql("INSERT INTO authority (id, certificate, key) VALUES (1, $1, $2) ON CONFLICT DO NOTHING");
            insert.bind(&candidate.certificate).bind(&candidate.key).run(self.store).await?;
        }
    }
}
