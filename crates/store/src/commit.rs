//! The one way in which a worker writes: the commits of many shards in one fenced transaction.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_model::{Commit, Due, Epoch, NodeWrite, Path, ShardId, Slot, State};

use crate::mail;
use crate::records::subtree;
use crate::sql::{Value, json, sql};
use crate::{Error, Result, Store, Tx, pools, steps, values};

/// A worker's claim to a slot. It holds until the slot's row has another epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotLease {
    pub slot: Slot,
    pub epoch: Epoch,
}

#[derive(Debug, Default)]
pub struct Landed {
    /// One for each commit, in order.
    pub results: Vec<Result<()>>,
    /// The slots of the shards that were written to.
    pub addressees: BTreeMap<ShardId, Slot>,
}

/// A worker's writes.
#[derive(Clone, Copy, Debug)]
pub struct Commits<'a> {
    pub(crate) store: &'a Store,
}

impl Commits<'_> {
    /// Writes each commit whole or not at all. A shard may appear only once.
    ///
    /// A commit that is `Fenced`, in `Conflict` or has bad `Data` does not keep the others from landing.
    pub async fn write(self, commits: &[(SlotLease, Commit)]) -> Landed {
        let failed = |error, count| Landed { results: vec![Err(error); count], ..Landed::default() };
        match self.write_together(commits).await {
            Ok(landed) => landed,
            Err(error) if error.is_transient() || commits.len() == 1 => failed(error, commits.len()),
            // The database does not say whose row it refused.
            Err(_) => {
                let mut all = Landed::default();
                for commit in commits.chunks(1) {
                    let one = self.write_together(commit).await.unwrap_or_else(|error| failed(error, 1));
                    all.results.extend(one.results);
                    all.addressees.extend(one.addressees);
                }
                all
            }
        }
    }

    async fn write_together(self, commits: &[(SlotLease, Commit)]) -> Result<Landed> {
        let texts = commits.iter().flat_map(|(_, it)| it.texts.iter().map(|text| (it.run, text)));
        self.store.texts().write(texts.collect()).await.map_err(|error| match error {
            // No commit has been tried.
            Error::InDoubt(cause) => Error::Unavailable(cause),
            other => other,
        })?;
        let mut tx = self.store.begin().await?;
        let held = lock_slots(&mut tx, commits).await?;
        let raised =
            raise_versions(&mut tx, commits.iter().filter(|(lease, _)| held.contains(lease))).await?;
        let verdict = |(lease, commit): &(SlotLease, Commit)| match held.contains(lease) {
            false => Err(Error::Fenced),
            true if raised.contains(&commit.shard) => Ok(()),
            true => Err(Error::Conflict),
        };
        let results = commits.iter().map(verdict).collect();
        let accepted: Vec<_> = commits.iter().filter(|commit| verdict(commit).is_ok()).collect();
        for (_, commit) in &accepted {
            remove(&mut tx, commit).await?;
        }
        write_nodes(&mut tx, &accepted).await?;
        steps::write(&mut tx, accepted.iter().map(|(_, it)| (it.run, it.shard, &it.head)).collect()).await?;
        write_discards(&mut tx, &accepted).await?;
        let addressees = write_mail(&mut tx, &accepted).await?;
        // Last, since it may take locks that pods wait for.
        pools::write_commits(&mut tx, accepted.iter().map(|(_, commit)| commit).collect()).await?;
        tx.commit().await?;
        Ok(Landed { results, addressees })
    }
}

/// A plain read would not fence: the leader could move the slot between it and our commit.
pub(crate) async fn lock_slots(tx: &mut Tx, commits: &[(SlotLease, Commit)]) -> Result<BTreeSet<SlotLease>> {
    let slots: BTreeSet<i64> = commits.iter().map(|(lease, _)| lease.slot.0.into()).collect();
    let locked = sql("SELECT slot, epoch FROM slots WHERE slot {in $1} ORDER BY slot {for share}");
    let rows = locked.ids(slots).all(tx).await?;
    rows.iter().map(|row| Ok(SlotLease { slot: row.get(0)?, epoch: row.get(1)? })).collect()
}

/// Writes the heads whose version still matches, and returns those shards.
async fn raise_versions(
    tx: &mut Tx,
    commits: impl Iterator<Item = &(SlotLease, Commit)>,
) -> Result<BTreeSet<ShardId>> {
    let mut heads = Vec::new();
    for (lease, commit) in commits {
        let Commit { shard, version, sealed, busy, head, .. } = commit;
        let data = commit.top_data_changed.then(|| json(&head.top.data)).transpose()?;
        heads.push(values![*shard, lease.slot, *version, *sealed, *busy, steps::stored_head(head)?, data]);
    }
    let update = sql("UPDATE shards SET version = item.version + 1, sealed = item.sealed, busy = item.busy,
             head = item.head, data = COALESCE(item.data, shards.data)
         FROM {each shard, slot, version, sealed, busy, head, data}
         WHERE shards.id = item.shard AND shards.slot = item.slot AND shards.version = item.version
         RETURNING id");
    update.each(heads).all(tx).await?.iter().map(|row| row.get(0)).collect()
}

/// What a manual retry takes away, and the rows of pools that have ended.
async fn remove(tx: &mut Tx, commit: &Commit) -> Result<()> {
    let range = |path: &Path| {
        let (first, beyond) = subtree(path);
        values![commit.run, first, beyond]
    };
    let under = sql("SELECT shards.id FROM {each run, low, high}
         JOIN shards ON shards.run = item.run AND shards.top >= item.low AND shards.top < item.high");
    let rows = under.each(commit.abandoned.iter().map(range)).all(&mut *tx).await?;
    let mut shards = rows.iter().map(|row| row.get(0)).collect::<Result<Vec<i64>>>()?;
    shards.retain(|shard| *shard != commit.shard.0);
    // A few hundred shards are as many nodes as one statement should delete.
    for shards in shards.chunks(256) {
        for delete in [
            "DELETE FROM shards WHERE id {in $1}",
            "DELETE FROM nodes WHERE shard {in $1}",
            "DELETE FROM steps WHERE shard {in $1}",
            "DELETE FROM shard_mail WHERE shard {in $1}",
        ] {
            sql(delete).ids(shards.iter().copied()).run(&mut *tx).await?;
        }
    }
    sql("DELETE FROM nodes WHERE (run, depth, path) IN (SELECT run, depth, path FROM {each run, depth, path})")
        .each(commit.removed.iter().map(|path| values![commit.run, path.depth(), path]))
        .run(tx)
        .await
        .map(drop)
}

pub(crate) async fn write_nodes(tx: &mut Tx, commits: &[&(SlotLease, Commit)]) -> Result<()> {
    const COLUMNS: &str = "run, depth, path, shard, live, failed, phase, kind, site, name, node, data";
    let (mut with_data, mut without_data) = (Vec::new(), Vec::new());
    for (_, commit) in commits {
        for write in &commit.nodes {
            let rows = if write.data_changed { &mut with_data } else { &mut without_data };
            rows.push(node_row(commit, write)?);
        }
    }
    for (rows, data) in [(with_data, ", data = excluded.data"), (without_data, "")] {
        let upsert = format!(
            "INSERT INTO nodes ({COLUMNS}) SELECT * FROM {{each {COLUMNS}}} WHERE TRUE
             ON CONFLICT (run, depth, path) DO UPDATE SET shard = excluded.shard, live = excluded.live,
                 failed = excluded.failed, phase = excluded.phase, kind = excluded.kind, site = excluded.site,
                 name = excluded.name, node = excluded.node{data}"
        );
        sql(upsert).each(rows).run(&mut *tx).await?;
    }
    Ok(())
}

fn node_row(commit: &Commit, write: &NodeWrite) -> Result<Vec<Value>> {
    let node = &write.node;
    let kind = match node.state {
        State::Pool(_) => "Pool",
        State::Attempt(_) if node.path.is_in_pool() => "Pool",
        State::Unresolved | State::PassedOver | State::Aborted => "Skipped",
        State::Attempt(_) => "Pod",
        State::Suspend { .. } => "Suspend",
        State::Root(_) => "Root",
        State::Steps { .. } => "Steps",
        State::Group => "Group",
        State::Dag => "Dag",
        State::Fanout(_) => "Fanout",
        State::Retry(_) => "Retry",
    };
    Ok(values![
        commit.run,
        node.path.depth(),
        &node.path,
        commit.shard,
        write.live,
        node.state.is_leaf() && node.phase.is_failure(),
        node.phase.as_str(),
        kind,
        node.site,
        // The column is for searching, and PostgreSQL's text has no NUL. The record has the true name.
        node.name.replace('\0', "\u{FFFD}"),
        json(node)?,
        write.changed_data().map_or_else(|| Ok(b"{}".to_vec()), json)?,
    ])
}

async fn write_discards(tx: &mut Tx, commits: &[&(SlotLease, Commit)]) -> Result<()> {
    let mut rows = Vec::new();
    for (lease, commit) in commits {
        for discard in &commit.discards {
            let due = match discard.due {
                Due::Now => "now",
                Due::OnCompletion => "completion",
                Due::OnSuccess => "success",
            };
            // Users write the delay, and adding the time to it must not overflow.
            let delay = i64::try_from(discard.delay.as_millis()).unwrap_or(i64::MAX).min(i64::MAX / 2);
            rows.push(values![
                &discard.uid,
                commit.run,
                lease.slot,
                &discard.namespace,
                &discard.name,
                due,
                delay
            ]);
        }
    }
    sql("INSERT INTO discards (uid, run, slot, namespace, name, due, delay_ms, due_at)
         SELECT item.*, CASE WHEN due = 'now' THEN {now} + delay_ms END
         FROM {each uid, run, slot, namespace, name, due, delay_ms} WHERE TRUE ON CONFLICT DO NOTHING")
    .each(rows)
    .run(tx)
    .await
    .map(drop)
}

pub(crate) async fn write_mail(
    tx: &mut Tx,
    commits: &[&(SlotLease, Commit)],
) -> Result<BTreeMap<ShardId, Slot>> {
    let (mut consumed, mut to_coordinator, mut to_shards) = (Vec::new(), Vec::new(), Vec::new());
    for (_, commit) in commits {
        consumed.extend(commit.consumed.iter().map(|letter| letter.0));
        to_shards.extend_from_slice(&commit.to_shards);
        for letter in &commit.to_coordinator {
            to_coordinator.push(values![commit.run, commit.shard, json(letter)?]);
        }
    }
    if !consumed.is_empty() {
        sql("DELETE FROM shard_mail WHERE id {in $1}").ids(consumed).run(&mut *tx).await?;
    }
    sql("INSERT INTO coordinator_mail (run, shard, letter) SELECT * FROM {each run, shard, letter}")
        .each(to_coordinator)
        .run(&mut *tx)
        .await?;
    if to_shards.is_empty() {
        return Ok(BTreeMap::new());
    }
    mail::post(tx, &to_shards).await?;
    let addressees = to_shards.iter().map(|(shard, _)| shard.0);
    let rows = sql("SELECT id, slot FROM shards WHERE id {in $1}").ids(addressees).all(tx).await?;
    rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
}
