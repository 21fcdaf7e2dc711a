//! Searching and pruning the archive, which is the runs that have finished.

use std::time::Duration;

use tiphys_model::{LabelSelector, LabelTerm, Run, RunId, Time};

use crate::chores::PURGED;
use crate::conditions::Conditions;
use crate::runs::{RUN_COLUMNS, run};
use crate::sql::sql;
use crate::{Result, Store};

/// More labels than anyone would pick from.
const MAX_LABELS: usize = 1000;
/// Of the labels and messages in one read, which are all that has no fixed size.
const PAGE_BYTES: usize = 1 << 20;
/// A run may have millions of rows.
const DELETE_TIMEOUT: Duration = Duration::from_secs(300);

/// The default selects every finished run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ArchiveFilter {
    pub namespace: Option<String>,
    pub uid: Option<String>,
    pub name: Option<String>,
    /// Any name but this.
    pub other_name: Option<String>,
    pub name_prefix: Option<String>,
    pub name_part: Option<String>,
    pub labels: LabelSelector,
    pub created_after: Option<Time>,
    pub started_after: Option<Time>,
    pub started_before: Option<Time>,
    pub finished_before: Option<Time>,
    /// Only runs that come after this one in the order of [`Archive::runs`].
    pub before: Option<RunId>,
    /// Only runs whose objects are gone.
    pub only_deleted: bool,
}

/// The runs that have finished.
#[derive(Clone, Copy, Debug)]
pub struct Archive<'a> {
    pub(crate) store: &'a Store,
}

impl Archive<'_> {
    /// The latest to be admitted first. Large ones come in shorter pages, so only an empty page is the end.
    pub async fn runs(self, filter: &ArchiveFilter, offset: usize, limit: usize) -> Result<Vec<Run>> {
        let mut only = Conditions::new("finished_at IS NOT NULL");
        only.given("namespace = ?", filter.namespace.as_ref());
        only.given("uid = ?", filter.uid.as_ref());
        only.given("name = ?", filter.name.as_ref());
        only.given("name <> ?", filter.other_name.as_ref());
        only.given("substr(name, 1, length(?)) = ?", filter.name_prefix.as_ref());
        only.given("replace(name, ?, '') <> name", filter.name_part.as_ref());
        only.given("created_at > ?", filter.created_after);
        only.given("started_at > ?", filter.started_after);
        only.given("started_at < ?", filter.started_before);
        only.given("finished_at < ?", filter.finished_before);
        only.given("id < ?", filter.before);
        only.given("object_exists = ?", filter.only_deleted.then_some(false));
        for LabelTerm { key, values, negated } in &filter.labels.terms {
            let mut label = format!("run = runs.id AND key = {}", only.param(key));
            match values.as_deref() {
                None => {}
                Some([]) => label += " AND FALSE",
                Some(values) => label += &format!(" AND value IN ({})", only.params(values)),
            }
            only.and(&format!(
                "{}EXISTS (SELECT 1 FROM run_labels WHERE {label})",
                if *negated { "NOT " } else { "" }
            ));
        }
        let (limit, offset) = (only.param(limit), only.param(offset));
        let query = only.within(|only| {
            format!(
                "SELECT {RUN_COLUMNS} FROM runs JOIN (
                     SELECT id, SUM(bytes) OVER (ORDER BY id DESC) - bytes AS earlier FROM (
                         SELECT id, COALESCE(length(labels), 0) + COALESCE(length(message), 0) AS bytes
                         FROM runs WHERE {only} ORDER BY id DESC LIMIT {limit} OFFSET {offset}
                     ) AS wanted
                 ) AS page ON page.id = runs.id
                 WHERE earlier < {PAGE_BYTES} ORDER BY runs.id DESC"
            )
        });
        query.all(self.store).await?.iter().map(run).collect()
    }

    pub async fn label_keys(self, namespace: Option<&str>) -> Result<Vec<String>> {
        self.labels("key", namespace, None).await
    }

    pub async fn label_values(self, namespace: Option<&str>, key: &str) -> Result<Vec<String>> {
        self.labels("value", namespace, Some(key)).await
    }

    async fn labels(self, column: &str, namespace: Option<&str>, key: Option<&str>) -> Result<Vec<String>> {
        let mut only = Conditions::new("finished_at IS NOT NULL");
        only.given("namespace = ?", namespace);
        only.given("key = ?", key);
        let query = only.within(|only| {
            format!("SELECT DISTINCT {column} FROM run_labels JOIN runs ON runs.id = run WHERE {only} ORDER BY 1 LIMIT {MAX_LABELS}")
        });
        query.all(self.store).await?.iter().map(|row| row.get(0)).collect()
    }

    /// Forgets a finished run whose object is gone. False if it is running, as after a retry.
    pub async fn delete(self, run: &Run) -> Result<bool> {
        let mut tx = self.store.begin().await?;
        let delete = sql("DELETE FROM runs WHERE id = $1 AND generation = $2 AND finished_at IS NOT NULL");
        if delete.bind(run.id).bind(run.generation).run(&mut tx).await? == 0 {
            return Ok(false);
        }
        let mail = sql("DELETE FROM shard_mail WHERE shard IN (SELECT id FROM shards WHERE run = $1)");
        mail.bind(run.id).run(&mut tx).await?;
        for table in PURGED.into_iter().map(|(table, _)| table).chain(["run_labels", "chores"]) {
            let delete = sql(format!("DELETE FROM {table} WHERE run = $1")).timeout(DELETE_TIMEOUT);
            delete.bind(run.id).run(&mut tx).await?;
        }
        // They waited for a retry that succeeds, and there can be none now.
        sql("DELETE FROM discards WHERE run = $1 AND due_at IS NULL").bind(run.id).run(&mut tx).await?;
        tx.commit().await.map(|()| true)
    }
}
