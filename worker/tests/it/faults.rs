//! Each attempt runs once, and trouble changes no outcome.

use std::time::Duration;

use serde_json::json;
use tiphys_loadtest::postgres::Postgres;
use tiphys_model::pod::PodView;
use tiphys_model::{Phase, RunId, ShardId};
use tiphys_store::sql::sql;

use crate::rig::{Rig, eventually, fan_out};

fn limited(count: u32, parallelism: u32) -> serde_json::Value {
    let mut spec = fan_out(count);
    spec["parallelism"] = json!(parallelism);
    spec
}

#[tokio::test]
async fn with_no_coordinator_in_reach_a_run_ends_at_three_writes_a_pod() {
    let rig = Rig::new(None).await;
    rig.pods.cluster().quick = true;
    let shard = rig.submit("plain", fan_out(40)).await;
    rig.start_owner("a").await;
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    rig.assert_each_ran_once(40);
    let mut requests = rig.pods.cluster().requests.clone();
    requests.sort();
    assert_eq!(requests, [["create"; 40], ["release"; 40], ["start"; 40]].concat());
}

#[tokio::test]
async fn results_outlive_a_worker_that_dies() {
    let rig = Rig::new(None).await;
    let shard = rig.submit("orphan", limited(20, 8)).await;
    let first = rig.start_owner("a").await;
    rig.until_running(8).await;
    first.abort();
    _ = first.await;
    rig.pods.cluster().finish_all();
    rig.start_owner("b").await;
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    rig.assert_each_ran_once(20);
}

#[tokio::test]
async fn a_worker_that_has_not_heard_of_its_successor_commits_and_creates_nothing() {
    let rig = Rig::new(None).await;
    let shard = rig.submit("zombie", limited(6, 2)).await;
    rig.move_slot("a").await;
    rig.start_worker("a", Duration::from_secs(3600)).await;
    let both_run = async || {
        let row = rig.store.records().shard(shard).await.unwrap().unwrap();
        (row.head.summary.pods.get(Phase::Running) == 2).then_some(row.version)
    };
    let version = eventually("both pods are stored as running", both_run).await;

    rig.move_slot("b").await;
    rig.pods.cluster().finish_all();
    eventually("it gives the slot up", async || rig.pods.cluster().is_unwatched().then_some(())).await;
    assert_eq!(rig.store.records().shard(shard).await.unwrap().unwrap().version, version);
    assert_eq!(rig.pods.cluster().pods.len(), 2);

    rig.start_owner("b").await;
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    rig.assert_each_ran_once(6);
}

#[tokio::test]
async fn a_slot_that_keeps_moving_between_live_workers_runs_each_pod_once() {
    let Some(postgres) = Postgres::shared() else { return };
    let rig = Rig::new(Some(postgres.create_database().unwrap())).await;
    rig.pods.cluster().quick = true;
    let shard = rig.submit("restless", limited(120, 6)).await;
    rig.start_owner("b").await;
    rig.start_owner("a").await;
    for (turn, owner) in (1..12).zip(["b", "a"].into_iter().cycle()) {
        eventually("pods run", async || (rig.pods.cluster().ran.len() >= turn * 10).then_some(())).await;
        rig.move_slot(owner).await;
    }
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    rig.assert_each_ran_once(120);
}

#[tokio::test]
async fn pods_that_end_while_the_database_is_down_keep_their_results() {
    let Some(postgres) = Postgres::for_test() else { return };
    let rig = Rig::new(Some(postgres.url())).await;
    let shard = rig.submit("outage", limited(20, 8)).await;
    rig.start_owner("a").await;
    rig.until_running(8).await;
    postgres.kill();
    rig.pods.cluster().finish_all();
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(rig.pods.cluster().pods.values().filter(|pod| pod.tracked).count(), 8);
    postgres.restart().unwrap();
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    rig.assert_each_ran_once(20);
}

#[tokio::test]
async fn a_commit_that_can_never_be_stored_fails_only_its_own_workflow() {
    let Some(postgres) = Postgres::shared() else { return };
    let rig = Rig::new(Some(postgres.create_database().unwrap())).await;
    let refuse = "ALTER TABLE nodes ADD CHECK (name NOT LIKE 'cursed%(2:2)')";
    sql(refuse).run(&rig.store).await.unwrap();
    rig.pods.cluster().quick = true;
    let (cursed, sound) = (rig.submit("cursed", fan_out(3)).await, rig.submit("sound", fan_out(3)).await);
    rig.start_owner("a").await;
    assert_eq!(rig.ending(sound).await.phase, Phase::Succeeded);
    let ending = rig.ending(cursed).await;
    assert!(ending.phase == Phase::Error && ending.message.contains("check constraint"), "{ending:?}");
    rig.assert_each_ran_once(3);
}

#[tokio::test]
async fn strays_are_swept_and_another_databases_pod_is_not() {
    let rig = Rig::new(None).await;
    let shard = rig.submit("swept", fan_out(1)).await;
    rig.start_owner("a").await;
    rig.until_running(1).await;
    let own = rig.pods.cluster().running().remove(0);
    let late = |name: &str| PodView {
        name: name.into(),
        uid: name.into(),
        gated: true,
        node_name: None,
        phase: Default::default(),
        ..own.clone()
    };
    let mut homeless = late("of-no-shard");
    homeless.id.iter_mut().for_each(|id| (id.run, id.shard) = (RunId(9), ShardId(9)));
    let stripped = PodView { id: None, ..late("of-no-attempt") };
    for pod in [
        late("of-another-uid"),
        homeless,
        stripped,
        PodView { database: Some("other".into()), ..late("foreign") },
    ] {
        rig.pods.cluster().put(pod);
    }
    eventually("the strays go", async || (rig.pods.cluster().pods.len() == 2).then_some(())).await;
    assert!(rig.pods.cluster().pods.keys().eq(["foreign", &own.name]));
    rig.pods.cluster().finish_all();
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    assert_eq!(rig.pods.cluster().ran.len(), 1);
}

#[tokio::test]
async fn pod_gc_deletes_released_pods_and_then_their_rows() {
    let rig = Rig::new(None).await;
    rig.pods.cluster().quick = true;
    let mut spec = fan_out(10);
    spec["podGC"] = json!({"strategy": "OnPodCompletion", "deleteDelayDuration": "0s"});
    let shard = rig.submit("tidy", spec).await;
    rig.start_owner("a").await;
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    let none_left =
        async || sql("SELECT uid FROM discards").all(&rig.store).await.unwrap().is_empty().then_some(());
    eventually("the discards are done", none_left).await;
    assert!(rig.pods.cluster().pods.is_empty());
    rig.assert_each_ran_once(10);
}
