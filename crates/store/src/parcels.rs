//! What is too large to travel in a pod's spec or in its termination message, and the logs that could
//! not go to their repository.

use tiphys_model::RunId;
use tiphys_model::exec::Direction;
use tiphys_model::pod::PodId;

use crate::sql::sql;
use crate::texts::PART_BYTES;
use crate::{Result, Store};

fn stored(direction: Direction) -> &'static str {
    match direction {
        Direction::Download => "download",
        Direction::Upload => "upload",
    }
}

/// Pods' tasks, reports and logs.
#[derive(Clone, Copy, Debug)]
pub struct Parcels<'a> {
    pub(crate) store: &'a Store,
}

impl Parcels<'_> {
    /// Safe to repeat: the latest body stays. Nothing is kept for a run that no longer exists.
    pub async fn put(self, pod_id: &PodId, direction: Direction, body: &[u8]) -> Result<()> {
        put(self.store, pod_id.run, pod_id.to_string(), stored(direction), body).await
    }

    pub async fn get(self, pod_id: &PodId, direction: Direction) -> Result<Option<Vec<u8>>> {
        get(self.store, pod_id.run, pod_id.to_string(), stored(direction)).await
    }

    /// The size of the task that a pod downloads, rounded up to whole parts if it has several.
    pub async fn download_bytes(self, pod_id: &PodId) -> Result<Option<usize>> {
        let size = sql(
            "SELECT length(body) * parts FROM parcels WHERE run = $1 AND attempt = $2 AND direction = $3",
        );
        let size = size.bind(pod_id.run).bind(pod_id.to_string()).bind(stored(Direction::Download));
        size.optional(self.store).await?.map(|row| row.get(0)).transpose()
    }

    /// As [`Self::put_parcel`]. It goes by the pod's UID, which a node keeps through retries of its run.
    pub async fn put_log(self, run: RunId, uid: &str, container: &str, log: &[u8]) -> Result<()> {
        put(self.store, run, format!("{uid}/{container}"), "log", log).await
    }

    pub async fn log(self, run: RunId, uid: &str, container: &str) -> Result<Option<Vec<u8>>> {
        get(self.store, run, format!("{uid}/{container}"), "log").await
    }
}

/// A large one goes in parts, since a backend needs several times the size of one value.
async fn put(store: &Store, run: RunId, key: String, kind: &'static str, body: &[u8]) -> Result<()> {
    let parts = body.len().div_ceil(PART_BYTES).max(1);
    let put = |part: usize| {
        let put = sql(
            "INSERT INTO parcels (run, attempt, direction, parts, body)
             SELECT id, $2, $3, $4, $5 FROM runs WHERE id = $1
             ON CONFLICT (run, attempt, direction) DO UPDATE SET parts = excluded.parts, body = excluded.body",
        );
        let body = body.chunks(PART_BYTES).nth(part).unwrap_or_default();
        put.bind(run).bind(&key).bind(direction(kind, part)).bind(parts).bind(body)
    };
    if parts == 1 {
        return put(0).run(store).await.map(drop);
    }
    let mut tx = store.begin().await?;
    for part in 0..parts {
        put(part).run(&mut tx).await?;
    }
    tx.commit().await
}

async fn get(store: &Store, run: RunId, key: String, kind: &'static str) -> Result<Option<Vec<u8>>> {
    let get = |part| {
        let get = sql("SELECT body, parts FROM parcels WHERE run = $1 AND attempt = $2 AND direction = $3");
        get.bind(run).bind(&key).bind(direction(kind, part))
    };
    let Some(first) = get(0).optional(store).await? else { return Ok(None) };
    if first.get::<usize>(1)? == 1 {
        return first.get(0).map(Some);
    }
    // From the start again, so that all parts are of one body.
    let mut tx = store.snapshot().await?;
    let first = get(0).one(&mut tx).await?;
    let (mut body, parts): (Vec<u8>, usize) = (first.get(0)?, first.get(1)?);
    body.reserve_exact((parts - 1) * PART_BYTES);
    for part in 1..parts {
        body.append(&mut get(part).one(&mut tx).await?.get(0)?);
    }
    Ok(Some(body))
}

fn direction(kind: &str, part: usize) -> String {
    if part == 0 { kind.into() } else { format!("{kind}.{part}") }
}
