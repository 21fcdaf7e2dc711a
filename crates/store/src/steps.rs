//! The counts of the steps that a shard's head leaves out: see [`Summary::steps`].

use std::borrow::Cow;
use std::collections::BTreeMap;

use tiphys_model::{Head, RunId, ShardId, SiteId, Summary, Tally};

use crate::sql::{Db, Value, json, sql};
use crate::{Result, Tx, values};

/// The head as it is stored.
pub(crate) fn stored_head(head: &Head) -> Result<Vec<u8>> {
    let mut head = Cow::Borrowed(head);
    if apart(&head).next().is_some() {
        head.to_mut().summary.steps.split_off(&Summary::FIRST_STEP_APART);
    }
    json(&head)
}

fn apart(head: &Head) -> impl Iterator<Item = (&SiteId, &Tally)> {
    head.summary.steps.range(Summary::FIRST_STEP_APART..)
}

/// Writes what [`stored_head`] leaves out of these heads.
pub(crate) async fn write(tx: &mut Tx, heads: Vec<(RunId, ShardId, &Head)>) -> Result<()> {
    let mut rows: Vec<Vec<Value>> = Vec::new();
    for (run, shard, head) in heads {
        for (site, tally) in apart(head) {
            rows.push(values![run, *site, shard, json(tally)?]);
        }
    }
    let upsert =
        sql("INSERT INTO steps (run, site, shard, tally) SELECT * FROM {each run, site, shard, tally}
         WHERE TRUE ON CONFLICT (run, site, shard) DO UPDATE SET tally = excluded.tally");
    upsert.each(rows).run(tx).await.map(drop)
}

pub(crate) async fn of_shards(
    db: impl Into<Db<'_>>,
    shards: &[ShardId],
) -> Result<BTreeMap<ShardId, Vec<(SiteId, Tally)>>> {
    let query = sql("SELECT shard, site, tally FROM steps WHERE shard {in $1}");
    let mut steps = BTreeMap::<_, Vec<_>>::new();
    for row in query.ids(shards.iter().map(|shard| shard.0)).all(db).await? {
        steps.entry(row.get(0)?).or_default().push((row.get(1)?, row.json(2)?));
    }
    Ok(steps)
}

/// Completes the counts of these sites in the merged summary of a run's stored heads.
pub(crate) async fn add(
    tx: &mut Tx,
    run: RunId,
    mut sites: Vec<SiteId>,
    summary: &mut Summary,
) -> Result<()> {
    sites.retain(|site| *site >= Summary::FIRST_STEP_APART);
    if !sites.is_empty() {
        let query = sql("SELECT site, tally FROM steps WHERE run = $1 AND site {in $2}").bind(run);
        for row in query.ids(sites.iter().map(|site| site.0.into())).all(tx).await? {
            summary.steps.entry(row.get(0)?).or_default().merge(&row.json(1)?);
        }
    }
    Ok(())
}
