//! The embedded cluster keeps the rules of Kubernetes that the servers rely on. Pods that run are tested
//! with `tiphys run`, whose program supervises them.

use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use tempfile::TempDir;
use tiphys_cluster::{DeletePod, Error, Kind, Objects, Paging, PodFilter, Pods, Selection, Watch, Watched};
use tiphys_local::{Files, ProcessPods, SimulatedPods, StateDir};
use tiphys_model::pod::{PodPhase, PodRef};
use tiphys_model::{Slot, labels};
use tiphys_store::Store;

async fn setup() -> (TempDir, StateDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let state = StateDir::new(folder.path());
    let store = Store::connect(&format!("sqlite://{}", state.database().display())).await.unwrap();
    (folder, state, store)
}

async fn next<T>(watch: &mut Watch<T>) -> Watched<T> {
    tokio::time::timeout(Duration::from_secs(60), watch.next()).await.expect("an event").unwrap()
}

fn filter() -> PodFilter {
    PodFilter { namespace: None, database: "db".into(), slots: [Slot(1)].into() }
}

fn pod(name: &str) -> Value {
    json!({"metadata": {"name": name, "annotations": {labels::ATTEMPT: name}}, "spec": {"containers": [{"name": "main"}]}})
}

#[tokio::test]
async fn a_finalizer_holds_an_object_and_a_watcher_gets_its_last_state() {
    let (_folder, state, _) = setup().await;
    let (files, other) = (Files::new(&state), Files::new(&state));
    let workflow = json!({"metadata": {"name": "a", "finalizers": ["keep"]}});
    let first = files.create(Kind::Workflow, "ns", &workflow).await.unwrap();
    let mut watch = other.watch(Kind::Workflow, Selection::default());
    for expected in [Watched::ListStarted, Watched::Seen(first.clone()), Watched::ListEnded] {
        assert_eq!(next(&mut watch).await, expected);
    }

    files.delete(Kind::Workflow, "ns", "a", &Default::default()).await.unwrap();
    assert!(matches!(files.replace(Kind::Workflow, "ns", &first).await, Err(Error::Conflict(_))));
    let last = json!({"metadata": {"finalizers": null}, "status": {"phase": "Failed"}});
    files.patch(Kind::Workflow, "ns", "a", &last).await.unwrap();
    assert!(matches!(next(&mut watch).await, Watched::Left(left) if left["status"] == last["status"]));
    assert!(matches!(other.get(Kind::Workflow, "ns", "a").await, Err(Error::NotFound(_))));
}

#[tokio::test]
async fn lists_page_and_names_stay_inside_the_folder() {
    let (_folder, state, _) = setup().await;
    let files = Files::new(&state);
    let create = async |namespace, name| {
        files.create(Kind::ConfigMap, namespace, &json!({"metadata": {"name": name}})).await
    };
    for (namespace, name) in [("x", "b"), ("x-y", "a"), ("x", "a")] {
        create(namespace, name).await.unwrap();
    }
    for (namespace, name) in [("..", "a"), ("x", "../a"), ("x", ""), ("", "a")] {
        assert!(matches!(create(namespace, name).await, Err(Error::Rejected(_))), "{namespace} {name}");
    }
    let list = async |after| {
        files.list(Kind::ConfigMap, &Selection::default(), &Paging { limit: Some(2), after }).await
    };
    let rest = list(list(None).await.unwrap().next).await.unwrap();
    assert_eq!(
        (rest.items.len(), &rest.items[0]["metadata"]["namespace"], rest.next),
        (1, &json!("x-y"), None)
    );
}

#[tokio::test]
async fn both_runtimes_fence_by_uid_and_keep_a_deleted_pod_until_its_release() {
    let (_folder, state, store) = setup().await;
    let runtimes: [&dyn Pods; 2] =
        [&ProcessPods::new(&state, store.clone()), &SimulatedPods::new(&state, store)];
    for pods in runtimes {
        let created = pods.create("ns", &pod("a"), Slot(1), "db").await.unwrap();
        assert!(matches!(pods.create("ns", &pod("a"), Slot(1), "db").await, Err(Error::AlreadyExists(_))));
        let [ours, other] = [created.uid, "other".into()].map(|uid| PodRef { name: "a".into(), uid });
        assert!(matches!(pods.start("ns", &other).await, Err(Error::Conflict(_))));
        assert!(matches!(pods.release("ns", &other).await, Err(Error::Conflict(_))));

        pods.delete("ns", &ours, DeletePod::default()).await.unwrap();
        let deleted = pods.get("ns", "a").await.unwrap();
        assert!(deleted.gated && deleted.has_ended());
        pods.release("ns", &ours).await.unwrap();
        assert!(matches!(pods.get("ns", "a").await, Err(Error::NotFound(_))));
    }
}

#[tokio::test]
async fn a_slots_next_owner_finds_its_unreleased_simulated_pods() {
    let (_folder, state, store) = setup().await;
    let first = SimulatedPods::new(&state, store.clone());
    for name in ["released", "ended"] {
        let uid = first.create("ns", &pod(name), Slot(1), "db").await.unwrap().uid;
        let pod = PodRef { name: name.into(), uid };
        first.start("ns", &pod).await.unwrap();
        if name == "released" {
            first.release("ns", &pod).await.unwrap();
        }
    }
    let ended = first.get("ns", "ended").await.unwrap();
    assert_eq!(ended.phase, PodPhase::Succeeded);

    assert_eq!(SimulatedPods::new(&state, store.clone()).get("ns", "ended").await.as_ref(), Ok(&ended));
    let mut watch = SimulatedPods::new(&state, store).watch(filter());
    for expected in [Watched::ListStarted, Watched::Seen(ended), Watched::ListEnded] {
        assert_eq!(next(&mut watch).await, expected);
    }
}
