//! What is too large to travel in a pod's spec or in its termination message, and the logs that could
//! not go to their repository.

use tiphys_model::RunId;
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
        put(self, attempt.run, attempt.to_string(), stored(direction), body).await
    }

    pub async fn parcel(&self, attempt: &Attempt, direction: Direction) -> Result<Option<Vec<u8>>> {
        get(self, attempt.run, attempt.to_string(), stored(direction)).await
    }

    /// As [`Self::put_parcel`]. It goes by the pod's UID, which a node keeps through retries of its run.
    pub async fn put_log(&self, run: RunId, uid: &str, container: &str, log: &[u8]) -> Result<()> {
        put(self, run, format!("{uid}/{container}"), "log", log).await
    }

    pub async fn log(&self, run: RunId, uid: &str, container: &str) -> Result<Option<Vec<u8>>> {
        get(self, run, format!("{uid}/{container}"), "log").await
    }
}

async fn put(store: &Store, run: RunId, key: String, kind: &'static str, body: &[u8]) -> Result<()> {
    let put = sql(
        "INSERT INTO parcels (run, attempt, direction, body) SELECT id, $2, $3, $4 FROM runs WHERE id = $1
         ON CONFLICT (run, attempt, direction) DO UPDATE SET body = excluded.body",
    );
    put.bind(run).bind(key).bind(kind).bind(body).run(store).await.map(drop)
}

async fn get(store: &Store, run: RunId, key: String, kind: &'static str) -> Result<Option<Vec<u8>>> {
    let get = sql("SELECT body FROM parcels WHERE run = $1 AND attempt = $2 AND direction = $3");
    get.bind(run).bind(key).bind(kind).optional(store).await?.map(|row| row.get(0)).transpose()
}
