//! What is too large to travel in a pod's spec or in its termination message.

use tiphys_model::exec::Direction;
use tiphys_model::pod::Attempt;

use crate::sql::sql;
use crate::{Result, Store};

fn stored(direction: Direction) -> &'static str {
    match direction {
        Direction::Download => "download",
        Direction::Upload => "upload",
    }
}

impl Store {
    /// Safe to repeat: the latest body stays. Nothing is kept for a run that no longer exists.
    pub async fn put_parcel(&self, attempt: &Attempt, direction: Direction, body: &[u8]) -> Result<()> {
        sql("INSERT INTO parcels (run, attempt, direction, body) SELECT id, $2, $3, $4 FROM runs WHERE id = $1
             ON CONFLICT (run, attempt, direction) DO UPDATE SET body = excluded.body")
        .bind(attempt.run)
        .bind(attempt.to_string())
        .bind(stored(direction))
        .bind(body)
        .run(self)
        .await
        .map(drop)
    }

    pub async fn parcel(&self, attempt: &Attempt, direction: Direction) -> Result<Option<Vec<u8>>> {
        let row = sql("SELECT body FROM parcels WHERE run = $1 AND attempt = $2 AND direction = $3")
            .bind(attempt.run)
            .bind(attempt.to_string())
            .bind(stored(direction))
            .optional(self)
            .await?;
        row.map(|row| row.get(0)).transpose()
    }
}
