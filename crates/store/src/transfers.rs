//! What the API must know of a parcel before it has room for it.

use tiphys_model::pod::Attempt;

use crate::sql::sql;
use crate::{Result, Store};

impl Store {
    /// The size of the task that an attempt downloads. `None` if it has none.
    pub async fn download_bytes(&self, attempt: &Attempt) -> Result<Option<usize>> {
        let size = sql("SELECT CAST(length(body) AS BIGINT) FROM parcels
             WHERE run = $1 AND attempt = $2 AND direction = 'download'");
        size.bind(attempt.run)
            .bind(attempt.to_string())
            .optional(self)
            .await?
            .map(|row| row.get(0))
            .transpose()
    }
}
