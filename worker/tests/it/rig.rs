//! Workers on one database, and as much of a coordinator as runs of one shard need.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tiphys_engine::{Program, root_head};
use tiphys_local::{Files, StateDir};
use tiphys_model::mail::ToShard;
use tiphys_model::{Node, RunId, RunSpec, Settings, ShardId, Slot, Source, Time};
use tiphys_store::Store;
use tiphys_store::sql::{self, sql};
use tiphys_worker::Config;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::pods::FakePods;

pub const SLOT: Slot = Slot(7);

pub struct Rig {
    pub store: Store,
    pub pods: Arc<FakePods>,
    pub objects: Arc<Files>,
    pub shutdown: CancellationToken,
    url: String,
    _folder: TempDir,
}

/// The spec of one loop over `count` pods.
pub fn fan_out(count: u32) -> Value {
    json!({"entrypoint": "main", "templates": [
        {"name": "main", "steps": [[{"name": "item", "template": "work", "withSequence": {"count": count.to_string()}}]]},
        {"name": "work", "container": {"image": "busybox", "command": ["true"]}},
    ]})
}

pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let wait = async {
        loop {
            if let Some(found) = probe().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap_or_else(|_| panic!("never: {what}"))
}

impl Rig {
    /// On SQLite, unless it is given a URL.
    pub async fn new(url: Option<String>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let url = url.unwrap_or_else(|| format!("sqlite://{}/tiphys.db", folder.path().display()));
        let store = Store::connect(&url).await.unwrap();
        let (pods, objects) =
            (FakePods::new(store.clone()).into(), Files::new(&StateDir::new(folder.path())).into());
        Self { store, pods, objects, shutdown: CancellationToken::new(), url, _folder: folder }
    }

    pub async fn start_worker(&self, id: &str, poll_interval: Duration) -> JoinHandle<()> {
        let config = Config {
            id: id.into(),
            qps: 0,
            poll_interval,
            sweep_interval: Duration::ZERO,
            ..Config::default()
        };
        let store = Store::connect(&self.url).await.unwrap();
        tokio::spawn(tiphys_worker::run(
            config,
            store,
            self.pods.clone(),
            self.objects.clone(),
            self.shutdown.clone(),
        ))
    }

    /// Gives the slot to a new worker, which learns of everything by its poll.
    pub async fn start_owner(&self, id: &str) -> JoinHandle<()> {
        self.move_slot(id).await;
        self.start_worker(id, Duration::from_millis(50)).await
    }

    pub async fn move_slot(&self, owner: &str) {
        let update = sql("UPDATE slots SET owner = $1, epoch = epoch + 1 WHERE slot = $2");
        update.bind(owner).bind(SLOT).run(&self.store).await.unwrap();
    }

    /// Returns the run's root shard.
    pub async fn submit(&self, name: &str, spec: Value) -> ShardId {
        let workflow = json!({"metadata": {"name": name, "namespace": "default", "uid": name}, "spec": spec});
        // As under a coordinator that manages one namespace.
        let settings = Settings { shared_caches: true, ..Settings::default() };
        let spec =
            RunSpec { source: Source { workflow, ..Source::default() }, settings, ..RunSpec::default() };
        let mut tx = self.store.begin().await.unwrap();
        let insert = sql("INSERT INTO runs (spec) VALUES ($1) RETURNING id").bind(sql::json(&spec).unwrap());
        let run: RunId = insert.one(&mut tx).await.unwrap().get(0).unwrap();
        let head = root_head(&Program::new(run, spec).unwrap(), Time::now());
        let shard = tiphys_store::insert_shard(&mut tx, run, None, SLOT, &head).await.unwrap();
        tiphys_store::post(&mut tx, &[(shard, ToShard::Start)]).await.unwrap();
        tx.commit().await.unwrap();
        shard
    }

    /// The workflow's node, once its shard has sealed.
    pub async fn ending(&self, shard: ShardId) -> Node {
        let sealed = async || self.store.records().shard(shard).await.ok().flatten().filter(|row| row.sealed);
        eventually("the shard seals", sealed).await.head.top
    }

    pub async fn until_running(&self, count: usize) {
        eventually("pods run", async || (self.pods.cluster().running().len() == count).then_some(())).await;
    }

    #[track_caller]
    pub fn assert_each_ran_once(&self, count: usize) {
        let cluster = self.pods.cluster();
        let distinct: std::collections::BTreeSet<_> = cluster.ran.iter().collect();
        assert_eq!((cluster.ran.len(), distinct.len()), (count, count));
        assert!(cluster.pods.values().all(|pod| !pod.tracked), "every pod is released");
    }
}
