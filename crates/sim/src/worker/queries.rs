//! The answers to an engine's queries.

use std::sync::Arc;

use tiphys_model::{Answer, Path, Query, RunId, ShardId};

use crate::world::World;

/// Short, so that small loops have several pages.
const PAGE: usize = 4;

pub fn answer(
    World { database, cluster, .. }: &mut World,
    run: RunId,
    shard: ShardId,
    query: Query,
) -> Answer {
    match query {
        Query::Items { fanout, first, outputs } => {
            let items = database.children(run, &fanout).into_iter();
            let mut items: Vec<_> =
                items.filter(|item| item.path.index() >= Some(first)).take(PAGE).collect();
            let texts =
                items.iter_mut().flat_map(|item| outputs.among(&mut Arc::make_mut(&mut item.data).outputs));
            database.read_texts(run, texts);
            Answer::Nodes(items)
        }
        Query::Shard => Answer::Nodes(database.shard_nodes(shard, false)),
        Query::Texts(mut texts) => {
            database.read_texts(run, texts.iter_mut());
            Answer::Texts(texts)
        }
        Query::Failures { after } => {
            let rank = |path: &Path| (path.depth(), path.clone());
            let mut failed = database.nodes(run);
            failed
                .retain(|node| node.phase.is_failure() && Some(rank(&node.path)) > after.as_ref().map(rank));
            failed.sort_by_key(|node| rank(&node.path));
            failed.truncate(PAGE);
            Answer::Nodes(failed)
        }
        Query::Parameter { name, key, .. } => Answer::Parameter(cluster.config_map(&name, &key)),
        Query::Recall { cache, key } => Answer::Recalled(database.cached(&cache, &key).last().cloned()),
        Query::Remember { cache, key, entry } => {
            database.cache(cache, key, entry);
            Answer::Remembered
        }
        Query::Upload(_) => Answer::Upload(None),
        // A kubelet removes the logs of a pod that is deleted.
        Query::KeepLogs { pod, logs } => match cluster.pod(&pod.name) {
            Some(pod) if pod.view.deletion.is_none() => Answer::LogsKept {
                archived: logs.into_iter().map(|log| log.artifact).collect(),
                trouble: None,
            },
            _ => Answer::Refused("the pod is deleted".into()),
        },
    }
}
