//! The marks on shards that a worker may have died of, and ending a shard that no engine can load.

use std::sync::Arc;

use tiphys_model::crash::{self, CONDEMNED, SUSPECT, Wreck};
use tiphys_model::{Commit, Head, Node, NodeWrite, Path, ShardId, Slot, Time};

use crate::commit::{lock_slots, write_mail, write_nodes};
use crate::runs::optional;
use crate::sql::{json, sql};
use crate::{Error, Found, Result, SlotLease, Store, Tx, pools, steps};

/// A wreck's longer records are not read, since one of them may be what killed the others.
const SAFE_BYTES: usize = 256 << 10;
const ROWS: usize = 100;

/// These slots have a new owner, so the last may have died of one of the shards that it had to load.
pub(crate) async fn mark_slots(tx: &mut Tx, slots: impl Iterator<Item = Slot>) -> Result<()> {
    let mark = sql("UPDATE shards SET crashes = crashes + 1 WHERE crashes < $2 AND id IN (
         SELECT id FROM shards WHERE id IN (SELECT shard FROM shard_mail) AND slot {in $1}
         UNION SELECT id FROM shards WHERE busy AND slot {in $1})");
    mark.ids(slots.map(|slot| slot.0.into())).bind(SUSPECT).run(tx).await.map(drop)
}

/// The marks on shards, and their wrecks.
#[derive(Clone, Copy, Debug)]
pub struct Crashes<'a> {
    pub(crate) store: &'a Store,
}

impl Crashes<'_> {
    pub(crate) async fn mark_shard(self, lease: SlotLease, shard: ShardId) -> Result<()> {
        let mark = sql("UPDATE shards SET crashes = crashes + 1
             WHERE id = $1 AND slot IN (SELECT slot FROM slots WHERE slot = $2 AND epoch = $3)");
        mark.bind(shard).bind(lease.slot).bind(lease.epoch).run(self.store).await.map(drop)
    }

    /// For a shard that not even an engine which knows that it is broken can end.
    pub async fn condemn(self, lease: SlotLease, shard: ShardId, cause: &str) -> Result<()> {
        let condemn = sql("UPDATE shards SET crashes = $4, trouble = $5
             WHERE id = $1 AND slot IN (SELECT slot FROM slots WHERE slot = $2 AND epoch = $3)");
        let condemn = condemn.bind(shard).bind(lease.slot).bind(lease.epoch);
        condemn.bind(CONDEMNED).bind(json(&cause)?).run(self.store).await.map(drop)
    }

    /// These shards have not killed their worker. That stays true whoever owns them, so it needs no fence.
    pub async fn acquit(self, shards: &[ShardId]) -> Result<()> {
        // A statement each, so that this holds no row while it waits for one that a commit holds.
        for shard in shards {
            let acquit = sql("UPDATE shards SET crashes = 0 WHERE id = $1 AND crashes > 0 AND crashes < $2");
            acquit.bind(*shard).bind(CONDEMNED).run(self.store).await?;
        }
        Ok(())
    }

    /// Of a shard that is condemned, or else `unreadable` for this reason.
    pub async fn wreck(self, shard: ShardId, unreadable: Option<String>) -> Result<Found> {
        let query = sql("SELECT run, parent, top, start, items, sealed, halt, trouble
             FROM shards JOIN runs ON runs.id = shards.run WHERE shards.id = $1");
        let Some(row) = query.bind(shard).optional(self.store).await? else { return Ok(Found::Nothing) };
        Ok(Found::Wreck(Box::new(Wreck {
            run: row.get(0)?,
            shard,
            parent: row.get(1)?,
            top: row.get(2)?,
            start: row.get(3)?,
            items: row.get(4)?,
            sealed: row.get(5)?,
            halt: optional(&row, 6)?,
            is_condemned: unreadable.is_none(),
            cause: unreadable.or(optional(&row, 7)?).unwrap_or_else(|| crash::cause("a shard")),
        })))
    }

    /// Seals a wreck whose pods are gone. Its nodes end in Error, and those that cannot be read are
    /// deleted. It stays condemned, so a retry of its run ends in the same way.
    pub async fn seal_wreck(self, lease: SlotLease, wreck: &Wreck, now: Time) -> Result<()> {
        let mut tx = self.store.begin().await?;
        let mut commits = [(lease, Commit { run: wreck.run, shard: wreck.shard, ..Commit::default() })];
        if !lock_slots(&mut tx, &commits).await?.contains(&lease) {
            return Err(Error::Fenced);
        }
        let seal = sql("UPDATE shards SET sealed = TRUE, busy = FALSE, version = version + 1, crashes = $3, trouble = $4
             WHERE id = $1 AND sealed = $2
             RETURNING CASE WHEN length(head) <= $5 THEN head END, CASE WHEN length(data) <= $5 THEN data END");
        let seal = seal.bind(wreck.shard).bind(wreck.sealed).bind(CONDEMNED).bind(json(&wreck.cause)?);
        let old = seal.bind(SAFE_BYTES).optional(&mut tx).await?.ok_or(Error::Conflict)?;
        if !wreck.sealed {
            let mut head: Head = old.json(0).unwrap_or_default();
            let apart = steps::of_shards(&mut tx, &[wreck.shard]).await;
            head.summary.steps.extend(apart.unwrap_or_default().into_values().flatten());
            head.top.data = old.json(1).unwrap_or_default();
            let head = wreck.head(head, now);
            let write = sql("UPDATE shards SET head = $2, data = $3 WHERE id = $1").bind(wreck.shard);
            write.bind(steps::stored_head(&head)?).bind(json(&head.top.data)?).run(&mut tx).await?;
            steps::write(&mut tx, vec![(wreck.run, wreck.shard, &head)]).await?;
            while let Some(nodes) = end_some_nodes(&mut tx, wreck, now).await? {
                commits[0].1.nodes = nodes;
                write_nodes(&mut tx, &[&commits[0]]).await?;
            }
        }
        sql("DELETE FROM shard_mail WHERE shard = $1").bind(wreck.shard).run(&mut tx).await?;
        let [(_, commit)] = &mut commits;
        (commit.to_coordinator, commit.to_shards) =
            (wreck.to_coordinator().into(), Vec::from_iter(wreck.to_parent()));
        commit.pool_orders.push(wreck.pool_order());
        write_mail(&mut tx, &[&commits[0]]).await?;
        pools::write_commits(&mut tx, vec![&commits[0].1]).await?;
        tx.commit().await
    }
}

/// `None` once no live node is left.
async fn end_some_nodes(tx: &mut Tx, wreck: &Wreck, now: Time) -> Result<Option<Vec<NodeWrite>>> {
    let query = sql(
        "SELECT CASE WHEN length(node) <= $2 THEN node END, CASE WHEN length(data) <= $2 THEN data END, path
         FROM nodes WHERE shard = $1 AND live LIMIT $3",
    );
    let rows = query.bind(wreck.shard).bind(SAFE_BYTES).bind(ROWS).all(&mut *tx).await?;
    let mut writes = Vec::new();
    for row in &rows {
        let path: Path = row.get(2)?;
        match row.json::<Node>(0) {
            Ok(mut node) if node.path == path && !path.is_in_pool() => {
                node.data = Arc::new(row.json(1).unwrap_or_default());
                wreck.end(&mut node, now);
                writes.push(NodeWrite { node, live: false, data_changed: true });
            }
            _ => {
                let delete = sql("DELETE FROM nodes WHERE run = $1 AND depth = $2 AND path = $3");
                delete.bind(wreck.run).bind(path.depth()).bind(&path).run(&mut *tx).await?;
            }
        }
    }
    Ok((!rows.is_empty()).then_some(writes))
}
