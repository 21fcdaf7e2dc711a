//! How runs, shards and nodes lie in their rows.

use std::sync::Arc;

use tiphys_model::{Head, Node, Path, RunId, RunSpec, ShardId, ShardRow, Slot};

use crate::sql::{Row, json, sql};
use crate::{Result, Store, Tx};

/// What [`shard`] reads.
pub(crate) const SHARD_COLUMNS: &str = "id, run, parent, slot, version, sealed, head, data";

pub(crate) fn shard(row: &Row) -> Result<ShardRow> {
    let mut head: Head = row.json(6)?;
    head.top.data = Arc::new(row.json(7)?);
    Ok(ShardRow {
        id: row.get(0)?,
        run: row.get(1)?,
        parent: row.get(2)?,
        slot: row.get(3)?,
        version: row.get(4)?,
        sealed: row.get(5)?,
        head,
    })
}

/// For [`node`], in what users are shown. A fan-out's data holds its items, which may be megabytes and which
/// no status or page shows.
pub(crate) const NODE_COLUMNS: &str =
    "node, CASE WHEN kind = 'Fanout' AND length(data) > 16384 THEN NULL ELSE data END";

/// Reads a row that starts with `node, data`. Select NULL for data that is not needed.
pub(crate) fn node(row: &Row) -> Result<Node> {
    let mut node: Node = row.json(0)?;
    if !row.is_null(1) {
        node.data = Arc::new(row.json(1)?);
    }
    Ok(node)
}

/// The keys of `path` and all that is under it lie from the first of these up to, but not at, the second.
pub(crate) fn subtree(path: &Path) -> (Vec<u8>, Vec<u8>) {
    let key = path.to_key();
    let end = [key.as_slice(), &[0xFF]].concat();
    (key, end)
}

impl Store {
    pub async fn run_spec(&self, run: RunId) -> Result<Option<RunSpec>> {
        let row = sql("SELECT spec FROM runs WHERE id = $1").bind(run).optional(self).await?;
        row.map(|row| row.json(0)).transpose()
    }

    /// For tests. Its summary lacks the steps that are stored apart, which [`Self::load_shard`] adds.
    pub async fn shard(&self, id: ShardId) -> Result<Option<ShardRow>> {
        let row =
            sql(format!("SELECT {SHARD_COLUMNS} FROM shards WHERE id = $1")).bind(id).optional(self).await?;
        row.as_ref().map(shard).transpose()
    }

    /// The next few children of a node from index `first` on, hooks aside, in order and with their data:
    /// about `bytes` of that, and at least one row if there is any.
    pub async fn items(&self, run: RunId, parent: &Path, first: u32, bytes: usize) -> Result<Vec<Node>> {
        const ROWS: usize = 5000;
        let (start, mut end) = (parent.child(first).to_key(), parent.hook(0).to_key());
        let read = |columns: &str, end: &[u8]| {
            let query = sql(format!(
                "SELECT {columns} FROM nodes WHERE run = $1 AND depth = $2 AND path >= $3 AND path < $4 ORDER BY path LIMIT $5"
            ));
            query.bind(run).bind(parent.depth() + 1).bind(start.as_slice()).bind(end).bind(ROWS)
        };
        // Both databases know a value's length without reading it.
        let mut total = 0;
        for row in read("path, CAST(length(data) AS BIGINT)", &end).all(self).await? {
            if total >= bytes {
                end = row.get(0)?;
                break;
            }
            total += usize::try_from(row.get::<i64>(1)?).unwrap_or(bytes);
        }
        read("node, data", &end).all(self).await?.iter().map(node).collect()
    }
}

impl Tx {
    /// Makes a shard, for tests that have no leader: a real one comes in a batch. Its worker loads it once
    /// it has mail, so post it `ToShard::Start`.
    pub async fn insert_shard(
        &mut self,
        run: RunId,
        parent: Option<ShardId>,
        slot: Slot,
        head: &Head,
    ) -> Result<ShardId> {
        sql("INSERT INTO shards (run, parent, top, slot, head, data) VALUES ($1, $2, $3, $4, $5, $6) RETURNING id")
            .bind(run)
            .bind(parent)
            .bind(&head.top.path)
            .bind(slot)
            .bind(json(head)?)
            .bind(json(&head.top.data)?)
            .one(self)
            .await?
            .get(0)
    }

    /// For the barrier: starts the delay of the run's discards that waited for its end.
    pub async fn arm_discards(&mut self, run: RunId, succeeded: bool) -> Result<u64> {
        sql("UPDATE discards SET due_at = {now} + delay_ms
             WHERE run = $1 AND due_at IS NULL AND (due = 'completion' OR $2)")
        .bind(run)
        .bind(succeeded)
        .run(self)
        .await
    }
}
