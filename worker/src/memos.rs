//! Memoization caches. A small one is Argo's ConfigMap, in Argo's format, so that existing ones keep working.
//!
//! Each write to a ConfigMap costs the API server all of it. So the entries that do not fit in a small one
//! go to the database, under the ConfigMap's UID: deleting the ConfigMap still clears the cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tiphys_cluster::{Error, Kind, Objects, found};
use tiphys_engine::Program;
use tiphys_model::{Answer, CacheEntry, RunId, Time, Values, labels};
use tiphys_store::{Cache, Store};

use crate::configmaps;
use crate::world::Unanswered;

/// A ConfigMap with this much takes no new key.
const FULL_BYTES: usize = 16 << 10;
/// For so long a run goes by its last read of a full one.
const FULL_FOR: Duration = Duration::from_secs(2);
/// As much as a ConfigMap could ever hold.
const MAX_ENTRY_BYTES: usize = 1 << 20;
/// Argo's collector of caches reads the time of the last hit. A fan-out of hits needs to write it once.
const HIT_RESOLUTION_SECONDS: i64 = 60;

type Result<T> = std::result::Result<T, Unanswered>;

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "nodeID")]
    node_id: String,
    outputs: Option<Values>,
    creation_timestamp: Option<Timestamp>,
    last_hit_timestamp: Option<Timestamp>,
    /// Of the workflow that saved it. Argo ignores this, and writes none.
    namespace: Option<String>,
}

pub struct Memos {
    store: Store,
    objects: Arc<dyn Objects>,
    /// By run, so that a run never sees a cache that was deleted before it began.
    full: DashMap<(RunId, String), (Instant, Arc<Value>)>,
}

/// The namespace of a run's caches.
fn home(program: &Program) -> &str {
    let settings = &program.spec.settings;
    if settings.shared_caches { &settings.controller_namespace } else { program.namespace() }
}

fn cache_of(map: &Value) -> Cache {
    let [uid, namespace, name] = ["uid", "namespace", "name"]
        .map(|field| map["metadata"][field].as_str().unwrap_or_default().to_owned());
    Cache { uid, namespace, name }
}

fn bytes(map: &Value) -> usize {
    let entries = map["data"].as_object().into_iter().flatten();
    entries.map(|(key, entry)| key.len() + entry.as_str().map_or(0, str::len)).sum()
}

fn timestamp(time: Time) -> Option<Timestamp> {
    Timestamp::from_second(time.as_secs()).ok()
}

fn malformed(cause: serde_json::Error) -> Unanswered {
    Unanswered::Never(format!("malformed cache entry: {cause}"))
}

impl Memos {
    pub fn new(store: Store, objects: Arc<dyn Objects>) -> Self {
        Self { store, objects, full: DashMap::new() }
    }

    pub fn forget_stale(&self) {
        self.full.retain(|_, (read, _)| read.elapsed() < FULL_FOR);
    }

    pub async fn recall(&self, program: &Program, cache: &str, key: &str, now: Time) -> Result<Answer> {
        let Some(map) = self.open(program, cache).await? else { return Ok(Answer::Recalled(None)) };
        let text = map["data"][key].as_str().filter(|text| !text.is_empty());
        let near: Option<Entry> = text.map(serde_json::from_str).transpose().map_err(malformed)?;
        let far = self.store.memos().get(&cache_of(&map), key).await?;
        let far: Option<Entry> = far.as_deref().map(serde_json::from_slice).transpose().map_err(malformed)?;
        // A ConfigMap that was once shared holds anybody's entries, even if it is in the run's own namespace.
        let may_use = |entry: &Entry| {
            !entry.node_id.is_empty()
                && (program.spec.settings.shared_caches
                    || entry.namespace.as_deref() == Some(program.namespace()))
        };
        let (near, far) = (near.filter(may_use), far.filter(may_use));
        let is_old = |hit: Timestamp| now.as_secs() - hit.as_second() >= HIT_RESOLUTION_SECONDS;
        if near.as_ref().is_some_and(|entry| entry.last_hit_timestamp.is_none_or(is_old))
            && bytes(&map) < FULL_BYTES
        {
            self.note_hit(&map, key, now).await;
        }
        let latest = near.into_iter().chain(far).max_by_key(|entry| entry.creation_timestamp);
        Ok(Answer::Recalled(latest.map(|entry| CacheEntry {
            node_id: entry.node_id,
            outputs: entry.outputs.unwrap_or_default(),
            created_at: Time(entry.creation_timestamp.unwrap_or_default().as_millisecond()),
        })))
    }

    async fn note_hit(&self, map: &Value, key: &str, now: Time) {
        let text = map["data"][key].as_str().unwrap_or_default();
        let Ok(Value::Object(mut entry)) = serde_json::from_str(text) else { return };
        entry.insert("lastHitTimestamp".into(), json!(timestamp(now)));
        let unchanged = json!({"resourceVersion": map["metadata"]["resourceVersion"]});
        let patch = json!({"metadata": unchanged, "data": {key: json!(entry).to_string()}});
        let Cache { namespace, name, .. } = cache_of(map);
        if let Err(error) = self.objects.patch(Kind::ConfigMap, &namespace, &name, &patch).await {
            tracing::debug!(%error, cache = name, "the time of a cache hit was not recorded");
        }
    }

    pub async fn remember(
        &self,
        program: &Program,
        cache: &str,
        key: &str,
        entry: &CacheEntry,
    ) -> Result<Answer> {
        let too_large =
            || Unanswered::Never(format!("its outputs pass the limit of {} MiB", MAX_ENTRY_BYTES >> 20));
        if entry.outputs.texts().map(|text| text.len()).sum::<usize>() > MAX_ENTRY_BYTES {
            return Err(too_large());
        }
        let (namespace, created) = (home(program), timestamp(entry.created_at));
        let entry = Entry {
            node_id: entry.node_id.clone(),
            outputs: Some(entry.outputs.clone()).filter(|outputs| !outputs.is_empty()),
            creation_timestamp: created,
            last_hit_timestamp: created,
            namespace: Some(program.namespace().into()),
        };
        let entry = json!(entry).to_string();
        let map = match self.open(program, cache).await? {
            Some(map) => map,
            None => {
                let map = json!({"metadata": {"name": cache, "labels": {labels::CONFIGMAP_TYPE: "Cache"}}});
                match self.objects.create(Kind::ConfigMap, namespace, &map).await {
                    // Room for pods comes as pods end. Room for a ConfigMap may never come, and the work is done.
                    Err(Error::Quota(cause)) => return Err(Unanswered::Never(cause)),
                    created => created?.into(),
                }
            }
        };
        if entry.len() > FULL_BYTES || bytes(&map) >= FULL_BYTES {
            self.store.memos().put(&cache_of(&map), key, entry.as_bytes()).await?;
        } else {
            // A patch of one key, so that the items of a fan-out do not conflict with each other.
            let patch = json!({"data": {key: entry}});
            let patched = found(self.objects.patch(Kind::ConfigMap, namespace, cache, &patch).await)?;
            patched.ok_or_else(|| Error::Conflict("the cache was deleted".into()))?;
        }
        Ok(Answer::Remembered)
    }

    async fn open(&self, program: &Program, cache: &str) -> Result<Option<Arc<Value>>> {
        let key = (program.run, cache.to_owned());
        if let Some(known) = self.full.get(&key).filter(|known| known.0.elapsed() < FULL_FOR) {
            return Ok(Some(known.1.clone()));
        }
        let Some(map) = configmaps::get(&*self.objects, home(program), cache).await? else { return Ok(None) };
        if !configmaps::has_type(&map, "Cache") {
            let label = labels::CONFIGMAP_TYPE;
            return Err(Unanswered::Never(format!(
                "memoization configmap doesn't have label {label} = Cache, refusing to use it"
            )));
        }
        let map = Arc::new(map);
        if bytes(&map) >= FULL_BYTES {
            self.full.insert(key, (Instant::now(), map.clone()));
        }
        Ok(Some(map))
    }
}
