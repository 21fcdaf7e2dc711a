//! Parameters and memoization caches in ConfigMaps, in Argo's formats, so that existing ones keep working.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tiphys_cluster::{Error, Kind, Objects, Result, found};
use tiphys_model::{Answer, CacheEntry, Settings, Time, Values, labels};

/// Argo's collector of caches reads the time of the last hit. A fan-out of hits needs to write it once.
const HIT_RESOLUTION_SECONDS: i64 = 60;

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

/// Where a run's memoization caches are.
#[derive(Clone, Copy)]
pub struct Caches<'a> {
    /// The namespace of the ConfigMaps.
    home: &'a str,
    /// The namespace of the run.
    user: &'a str,
    shared: bool,
}

impl<'a> Caches<'a> {
    pub fn of(namespace: &'a str, settings: &'a Settings) -> Self {
        let shared = settings.shared_caches;
        Self {
            home: if shared { &settings.controller_namespace } else { namespace },
            user: namespace,
            shared,
        }
    }

    /// A ConfigMap that was once shared holds anybody's entries, even if it is in the run's own namespace.
    fn may_use(self, entry: &Entry) -> bool {
        self.shared || entry.namespace.as_deref() == Some(self.user)
    }
}

pub async fn parameter(objects: &dyn Objects, namespace: &str, name: &str, key: &str) -> Result<Answer> {
    let Some(map) = get(objects, namespace, name).await? else { return Ok(Answer::Parameter(None)) };
    if !has_type(&map, "Parameter") {
        let label = labels::CONFIGMAP_TYPE;
        return Err(Error::Rejected(format!(
            "ConfigMap '{name}' needs to have the label {label}: Parameter to load parameters"
        )));
    }
    Ok(Answer::Parameter(map["data"][key].as_str().map(Into::into)))
}

pub async fn recall(
    objects: &dyn Objects,
    caches: Caches<'_>,
    cache: &str,
    key: &str,
    now: Time,
) -> Result<Answer> {
    let (namespace, miss) = (caches.home, Ok(Answer::Recalled(None)));
    let Some(map) = open_cache(objects, namespace, cache, key).await? else { return miss };
    let Some(text) = map["data"][key].as_str().filter(|text| !text.is_empty()) else { return miss };
    let malformed = |cause| Error::Rejected(format!("malformed cache entry: {cause}"));
    let entry: Entry = serde_json::from_str(text).map_err(malformed)?;
    if entry.node_id.is_empty() || !caches.may_use(&entry) {
        return miss;
    }
    if entry.last_hit_timestamp.is_none_or(|hit| now.as_secs() - hit.as_second() >= HIT_RESOLUTION_SECONDS) {
        let mut touched: Value = serde_json::from_str(text).map_err(malformed)?;
        if let Some(fields) = touched.as_object_mut() {
            fields.insert("lastHitTimestamp".into(), json!(timestamp(now)));
        }
        let unchanged = json!({"resourceVersion": map["metadata"]["resourceVersion"]});
        let patch = json!({"metadata": unchanged, "data": {key: touched.to_string()}});
        if let Err(error) = objects.patch(Kind::ConfigMap, namespace, cache, &patch).await {
            tracing::debug!(%error, cache, "the time of a cache hit was not recorded");
        }
    }
    Ok(Answer::Recalled(Some(CacheEntry {
        node_id: entry.node_id,
        outputs: entry.outputs.unwrap_or_default(),
        created_at: Time(entry.creation_timestamp.unwrap_or_default().as_millisecond()),
    })))
}

pub async fn remember(
    objects: &dyn Objects,
    caches: Caches<'_>,
    cache: &str,
    key: &str,
    entry: &CacheEntry,
) -> Result<Answer> {
    let (namespace, created) = (caches.home, timestamp(entry.created_at));
    let entry = Entry {
        node_id: entry.node_id.clone(),
        outputs: Some(entry.outputs.clone()).filter(|outputs| !outputs.is_empty()),
        creation_timestamp: created,
        last_hit_timestamp: created,
        namespace: Some(caches.user.into()),
    };
    let data = json!({key: json!(entry).to_string()});
    if open_cache(objects, namespace, cache, key).await?.is_some() {
        // A patch of one key, so that the items of a fan-out do not conflict with each other.
        let patched = found(objects.patch(Kind::ConfigMap, namespace, cache, &json!({"data": data})).await)?;
        patched.ok_or_else(|| Error::Conflict("the cache was deleted".into()))?;
    } else {
        let metadata = json!({"name": cache, "labels": {labels::CONFIGMAP_TYPE: "Cache"}});
        match objects.create(Kind::ConfigMap, namespace, &json!({"metadata": metadata, "data": data})).await {
            // Room for pods comes as pods end. Room for a ConfigMap may never come, and the work is done.
            Err(Error::Quota(cause)) => return Err(Error::Rejected(cause)),
            created => created?,
        };
    }
    Ok(Answer::Remembered)
}

async fn open_cache(objects: &dyn Objects, namespace: &str, cache: &str, key: &str) -> Result<Option<Value>> {
    if key.is_empty() || key.starts_with('-') || !key.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
    {
        return Err(Error::Rejected(format!("invalid cache key: {key}")));
    }
    match get(objects, namespace, cache).await? {
        Some(map) if !has_type(&map, "Cache") => Err(Error::Rejected(format!(
            "memoization configmap doesn't have label {} = Cache, refusing to use it",
            labels::CONFIGMAP_TYPE
        ))),
        map => Ok(map),
    }
}

async fn get(objects: &dyn Objects, namespace: &str, name: &str) -> Result<Option<Value>> {
    // The name may come from a step's output. A read that fails is tried for ever, so refuse it here.
    let allowed = |c: u8| c.is_ascii_alphanumeric() || c == b'-' || c == b'.';
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || name.len() > 253
        || !name.bytes().all(allowed)
    {
        return Err(Error::Rejected(format!("{name:?} is not a valid name for a ConfigMap")));
    }
    found(objects.get(Kind::ConfigMap, namespace, name).await)
}

fn has_type(map: &Value, kind: &str) -> bool {
    map["metadata"]["labels"][labels::CONFIGMAP_TYPE] == kind
}

fn timestamp(time: Time) -> Option<Timestamp> {
    Timestamp::from_second(time.as_secs()).ok()
}
