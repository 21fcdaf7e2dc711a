//! Writing to shards' mailboxes, which both servers do.

use tiphys_model::ShardId;
use tiphys_model::mail::ToShard;

use crate::sql::{json, sql};
use crate::{Result, Tx, values};

/// Posts letters in order. Those to a shard that no longer exists are dropped.
pub async fn post(tx: &mut Tx, letters: &[(ShardId, ToShard)]) -> Result<()> {
    let rows = letters.iter().map(|(shard, letter)| Ok(values![*shard, json(letter)?]));
    // A join could reorder the letters, which a scalar subquery cannot.
    sql("INSERT INTO shard_mail (shard, letter) SELECT shard, letter FROM {each shard, letter}
         WHERE (SELECT id FROM shards WHERE id = item.shard) IS NOT NULL")
    .each(rows.collect::<Result<Vec<_>>>()?)
    .run(tx)
    .await
    .map(drop)
}
