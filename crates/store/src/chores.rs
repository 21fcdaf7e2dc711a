//! What is owed to a run after it has finished, its duration estimate, and its leaving the archive.

use std::time::Duration;

use tiphys_model::{Run, RunId, Time};

use crate::runs::{RUN_COLUMNS, run};
use crate::sql::sql;
use crate::{Error, Leader, Result, Store, values};

/// Holds for a run that is owed nothing, or only the deletion of its object.
const CLEANED_UP: &str =
    "planned = generation AND NOT EXISTS (SELECT 1 FROM chores WHERE run = runs.id AND kind <> 'expire')";
/// Nothing waits for an estimate, so a slow answer is better than none.
const ESTIMATE_TIMEOUT: Duration = Duration::from_secs(300);

/// The tables that grow with a run, each with its key. `shard_mail` is reached through `shards`.
pub(crate) const PURGED: [(&str, &str); 10] = [
    ("nodes", "run, depth, path"),
    ("steps", "run, site, shard"),
    ("parcels", "run, attempt, direction"),
    ("texts", "run, digest, part"),
    ("pool_items", "run, template, id"),
    ("pool_pods", "run, pod"),
    ("pool_runs", "run"),
    ("shards", "id"),
    ("samples", "run, period"),
    ("commands", "id"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// Delete its claims and its disruption budget.
    Release,
    /// Delete its object, for `ttlStrategy`.
    Expire,
    /// Delete the artifacts that go on completion.
    CompletionArtifacts,
    /// Delete the artifacts that go with the object. Not due while that exists.
    DeletionArtifacts,
}

impl Chore {
    pub const ALL: [Self; 4] =
        [Self::Release, Self::Expire, Self::CompletionArtifacts, Self::DeletionArtifacts];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::Expire => "expire",
            Self::CompletionArtifacts => "completion_artifacts",
            Self::DeletionArtifacts => "deletion_artifacts",
        }
    }
}

/// What is left to do for finished runs.
#[derive(Clone, Copy, Debug)]
pub struct Chores<'a> {
    pub(crate) store: &'a Store,
}

impl Chores<'_> {
    /// Settled runs whose chores have not been written for this generation.
    pub async fn unplanned_runs(self, limit: usize) -> Result<Vec<Run>> {
        let query = sql(format!(
            "SELECT {RUN_COLUMNS} FROM runs WHERE settled AND planned <> generation ORDER BY id LIMIT $1"
        ));
        query.bind(limit).all(self.store).await?.iter().map(run).collect()
    }

    /// The runs that are owed `chore`, and how often it has failed. A retry voids what was owed.
    pub async fn due(self, chore: Chore, now: Time, limit: usize) -> Result<Vec<(Run, u32)>> {
        let gone = if chore == Chore::DeletionArtifacts { "AND NOT runs.object_exists" } else { "" };
        let query = sql(format!(
            "SELECT {RUN_COLUMNS}, failures FROM chores JOIN runs ON runs.id = chores.run
             WHERE kind = $1 AND due_at <= $2 AND runs.planned = runs.generation {gone}
             ORDER BY due_at LIMIT $3"
        ));
        let rows = query.bind(chore.as_str()).bind(now).bind(limit).all(self.store).await?;
        let failures = RUN_COLUMNS.split(',').count();
        rows.iter().map(|row| Ok((run(row)?, row.get(failures)?))).collect()
    }

    /// Whether this generation has finished, and its claims or artifacts may still have to be deleted.
    pub async fn awaits_cleanup(self, run: &Run) -> Result<bool> {
        let query = sql(format!(
            "SELECT 1 FROM runs WHERE id = $1 AND generation = $2 AND finished_at IS NOT NULL AND NOT ({CLEANED_UP})"
        ));
        Ok(query.bind(run.id).bind(run.generation).optional(self.store).await?.is_some())
    }

    /// How long the latest Succeeded run with this label took, in seconds.
    pub async fn last_success_seconds(self, of: &Run, key: &str, value: &str) -> Result<Option<i64>> {
        // The column's name marks the query, for `pg_stat_activity` and for proxies.
        let query = sql("SELECT finished_at / 1000 - started_at / 1000 AS duration_estimate
             FROM run_labels JOIN runs ON runs.id = run_labels.run
             WHERE key = $1 AND value = $2 AND namespace = $3 AND phase = 'Succeeded' AND runs.id <> $4
             ORDER BY run_labels.run DESC LIMIT 1");
        let query = query.bind(key).bind(value).bind(&of.namespace).bind(of.id).timeout(ESTIMATE_TIMEOUT);
        query.optional(self.store).await?.map_or(Ok(None), |row| row.get(0))
    }

    /// Whether another object had this run's name, and was created at `since` or later.
    pub async fn had_namesake(self, of: &Run, since: Time) -> Result<bool> {
        let query =
            sql("SELECT 1 FROM runs WHERE namespace = $1 AND name = $2 AND id < $3 AND created_at >= $4");
        let query = query.bind(&of.namespace).bind(&of.name).bind(of.id).bind(since);
        Ok(query.optional(self.store).await?.is_some())
    }

    /// Runs that have left the archive, and may still have rows.
    pub async fn purges(self, limit: usize) -> Result<Vec<RunId>> {
        let rows = sql("SELECT run FROM purges ORDER BY run LIMIT $1").bind(limit).all(self.store).await?;
        rows.iter().map(|row| row.get(0)).collect()
    }

    /// Deletes at most `limit` rows of one table for one of [`Self::purges`]. True if none was left.
    /// Nothing can reach these rows any more, so it needs no fence.
    pub async fn purge_some(self, run: RunId, limit: usize) -> Result<bool> {
        let mail = sql("DELETE FROM shard_mail WHERE shard IN (SELECT id FROM shards WHERE run = $1)");
        mail.bind(run).run(self.store).await?;
        for (table, key) in PURGED {
            // Each of their rows may hold a megabyte.
            let limit = if matches!(table, "parcels" | "texts") { limit.div_ceil(100) } else { limit };
            let delete = sql(format!(
                "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE run = $1 LIMIT $2)"
            ));
            if delete.bind(run).bind(limit).run(self.store).await? == limit as u64 {
                return Ok(false);
            }
        }
        sql("DELETE FROM purges WHERE run = $1").bind(run).run(self.store).await.map(|_| true)
    }
}

/// The leader's changes to chores.
#[derive(Clone, Copy, Debug)]
pub struct ChoreWrites<'a> {
    pub(crate) leader: &'a Leader,
}

impl ChoreWrites<'_> {
    /// Writes all that this generation is owed, and when. `Conflict` if the run was retried meanwhile.
    pub async fn plan(self, run: &Run, chores: &[(Chore, Time)]) -> Result<()> {
        let mut tx = self.leader.begin().await?;
        let mark =
            sql("UPDATE runs SET planned = generation WHERE id = $1 AND generation = $2 AND planned <> $2");
        if mark.bind(run.id).bind(run.generation).run(&mut tx).await? == 0 {
            return Err(Error::Conflict);
        }
        sql("DELETE FROM chores WHERE run = $1").bind(run.id).run(&mut tx).await?;
        sql("INSERT INTO chores (run, generation, kind, due_at) SELECT * FROM {each run, generation, kind, due_at}")
            .each(chores.iter().map(|&(chore, at)| values![run.id, run.generation, chore.as_str(), at]))
            .run(&mut tx)
            .await?;
        tx.commit().await
    }

    pub async fn finish(self, run: &Run, chore: Chore) -> Result<()> {
        let finish = sql("DELETE FROM chores WHERE run = $1 AND generation = $2 AND kind = $3");
        let mut tx = self.leader.begin().await?;
        finish.bind(run.id).bind(run.generation).bind(chore.as_str()).run(&mut tx).await?;
        tx.commit().await
    }

    pub async fn postpone(self, run: &Run, chore: Chore, until: Time, failures: u32) -> Result<()> {
        let postpone = sql(
            "UPDATE chores SET due_at = $4, failures = $5 WHERE run = $1 AND generation = $2 AND kind = $3",
        );
        let postpone = postpone.bind(run.id).bind(run.generation).bind(chore.as_str());
        let mut tx = self.leader.begin().await?;
        postpone.bind(until).bind(failures).run(&mut tx).await?;
        tx.commit().await
    }

    pub async fn set_estimate(self, run: RunId, seconds: i64) -> Result<()> {
        let mut tx = self.leader.begin().await?;
        let set = sql("UPDATE runs SET estimated_duration = $2 WHERE id = $1");
        set.bind(run).bind(seconds).run(&mut tx).await?;
        tx.commit().await
    }

    /// Takes out of the archive up to `limit` runs that finished by `cutoff`, have no object and are owed
    /// nothing. Their records go first, so that nobody sees or retries half a run. Returns how many.
    pub async fn retire(self, cutoff: Time, limit: usize) -> Result<usize> {
        let is_spent = format!(
            "NOT object_exists AND finished_at <= $1 AND {CLEANED_UP}
             AND NOT EXISTS (SELECT 1 FROM commands WHERE run = runs.id AND outcome IS NULL)"
        );
        // Read first, since on SQLite even a delete of nothing takes the one write lock.
        let spent = sql(format!("SELECT id FROM runs WHERE {is_spent} LIMIT $2")).bind(cutoff).bind(limit);
        let spent: Vec<i64> =
            spent.all(&self.leader.store).await?.iter().map(|row| row.get(0)).collect::<Result<_>>()?;
        if spent.is_empty() {
            return Ok(0);
        }
        let mut tx = self.leader.begin().await?;
        let delete = sql(format!("DELETE FROM runs WHERE {is_spent} AND id {{in $2}} RETURNING id"));
        let rows = delete.bind(cutoff).ids(spent).all(&mut tx).await?;
        let gone: Vec<i64> = rows.iter().map(|row| row.get(0)).collect::<Result<_>>()?;
        // A discard without a time waited for a retry that succeeds, and there can be none now.
        for rest in ["run_labels WHERE", "chores WHERE", "discards WHERE due_at IS NULL AND"] {
            sql(format!("DELETE FROM {rest} run {{in $1}}")).ids(gone.iter().copied()).run(&mut tx).await?;
        }
        let owe = sql("INSERT INTO purges (run) SELECT run FROM {each run}");
        owe.each(gone.iter().map(|&run| values![run])).run(&mut tx).await?;
        tx.commit().await.map(|()| gone.len())
    }
}
