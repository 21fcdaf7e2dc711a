use http::Method;
use serde_json::{Value, json};
use tiphys_cluster::{DeletePod, Error, Kubernetes, NewPod, PodFilter, Pods, Watched};
use tiphys_loadtest::control_plane::{CONTROLLER, ControlPlane, UNPRIVILEGED};
use tiphys_model::pod::{PodId, PodRef};
use tiphys_model::{Slot, labels};

use crate::{next, setup};

fn manifest(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "main", "image": "busybox"}]}})
}

fn reference(pod: &NewPod) -> PodRef {
    PodRef { name: pod.name.clone(), uid: pod.uid.clone() }
}

fn stored(plane: &ControlPlane, namespace: &str, name: &str) -> Value {
    let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
    serde_json::from_str(&plane.request(Method::GET, &path, None).unwrap()).unwrap()
}

fn filter(namespace: &str) -> PodFilter {
    PodFilter { namespace: Some(namespace.into()), database: "db".into(), slots: [Slot(1), Slot(2)].into() }
}

/// Admission reads from caches, so what a test has just set up takes a moment to apply.
async fn refusal(pods: &Kubernetes, namespace: &str) -> Error {
    for pod_id in 0..600 {
        match pods.create(namespace, &manifest(&format!("p{pod_id}")), Slot(1), "db").await {
            Ok(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            Err(error) => return error,
        }
    }
    panic!("every pod was admitted");
}

#[tokio::test]
async fn start_and_release_leave_other_gates_and_finalizers() {
    let Some((plane, pods, ns)) = setup().await else { return };
    let mut pod = manifest("a");
    pod["metadata"]["annotations"] = json!({labels::ATTEMPT: PodId::default().to_string()});
    pod["metadata"]["finalizers"] = json!(["example.com/keep"]);
    pod["spec"]["schedulingGates"] = json!([{"name": "example.com/queue"}]);
    let created = pods.create(&ns, &pod, Slot(1), "db").await.unwrap();
    let seen = pods.get(&ns, "a").await.unwrap();
    assert!(seen.gated && seen.tracked && seen.id.is_some());
    assert_eq!(seen.other_gate.as_deref(), Some("example.com/queue"));
    assert_eq!(created, NewPod::from(seen));

    pods.start(&ns, &reference(&created)).await.unwrap();
    pods.release(&ns, &reference(&created)).await.unwrap();
    let pod = stored(plane, &ns, "a");
    assert_eq!(pod["spec"]["schedulingGates"], json!([{"name": "example.com/queue"}]));
    assert_eq!(pod["metadata"]["finalizers"], json!(["example.com/keep"]));
    assert_eq!(pod["metadata"]["labels"], json!({labels::COMPLETED: "true", labels::DATABASE: "db"}));
    assert_eq!(pod["metadata"]["managedFields"], Value::Null);
}

#[tokio::test]
async fn start_and_release_are_safe_to_repeat() {
    let Some((_, pods, ns)) = setup().await else { return };
    let pod = reference(&pods.create(&ns, &manifest("a"), Slot(1), "db").await.unwrap());
    for _ in 0..2 {
        pods.start(&ns, &pod).await.unwrap();
        pods.release(&ns, &pod).await.unwrap();
        let seen = pods.get(&ns, "a").await.unwrap();
        assert!(!seen.gated && !seen.tracked);
    }
    pods.delete(&ns, &pod, DeletePod::default()).await.unwrap();
    assert!(matches!(pods.get(&ns, "a").await, Err(Error::NotFound(_))));
    assert!(matches!(pods.start(&ns, &pod).await, Err(Error::NotFound(_))));
}

#[tokio::test]
async fn a_write_that_names_another_uid_or_version_changes_nothing() {
    let Some((_, pods, ns)) = setup().await else { return };
    let created = pods.create(&ns, &manifest("a"), Slot(1), "db").await.unwrap();
    let before = pods.get(&ns, "a").await.unwrap();
    let other = PodRef { name: "a".into(), uid: "0b0e5a52-0000-4000-8000-000000000000".into() };
    let stale = DeletePod { resource_version: Some("1".into()), grace_seconds: None };
    for result in [
        pods.start(&ns, &other).await,
        pods.release(&ns, &other).await,
        pods.delete(&ns, &other, DeletePod::default()).await,
        pods.delete(&ns, &reference(&created), stale).await,
    ] {
        assert!(matches!(result, Err(Error::Conflict(_))), "{result:?}");
    }
    assert_eq!(pods.get(&ns, "a").await.unwrap(), before);

    // Here the patch would remove the pod, which takes another path through the server.
    pods.delete(&ns, &reference(&created), DeletePod::default()).await.unwrap();
    assert!(matches!(pods.release(&ns, &other).await, Err(Error::Conflict(_))));
    assert!(pods.get(&ns, "a").await.unwrap().has_ended());
}

#[tokio::test]
async fn refusals_are_told_apart() {
    let Some((plane, pods, ns)) = setup().await else { return };
    let create = async |pods: &Kubernetes, ns: &str, pod| pods.create(ns, &pod, Slot(1), "db").await;
    create(&pods, &ns, manifest("a")).await.unwrap();
    assert!(matches!(create(&pods, &ns, manifest("a")).await, Err(Error::AlreadyExists(_))));
    assert!(matches!(create(&pods, &ns, manifest("No_Good")).await, Err(Error::Rejected(_))));
    assert!(matches!(create(&pods, "nowhere", manifest("a")).await, Err(Error::Rejected(_))));

    let powerless = Kubernetes::connect(Some(&plane.kubeconfig(UNPRIVILEGED[3]))).await.unwrap();
    assert!(matches!(create(&powerless, &ns, manifest("b")).await, Err(Error::Unavailable(_))));

    plane.request(Method::DELETE, &format!("/api/v1/namespaces/{ns}"), None).unwrap();
    let error = refusal(&pods, &ns).await;
    assert!(matches!(&error, Error::Rejected(message) if message.contains("being terminated")), "{error:?}");
}

#[tokio::test]
async fn a_full_quota_waits() {
    let Some((plane, pods, ns)) = setup().await else { return };
    let path = format!("/api/v1/namespaces/{ns}/resourcequotas");
    let quota = json!({"metadata": {"name": "q"}, "spec": {"hard": {"pods": "1"}}});
    let mut quota: Value =
        serde_json::from_str(&plane.request(Method::POST, &path, Some(&quota)).unwrap()).unwrap();
    quota["status"] = json!({"hard": {"pods": "1"}, "used": {"pods": "1"}});
    plane.request(Method::PUT, &format!("{path}/q/status"), Some(&quota)).unwrap();
    let error = refusal(&pods, &ns).await;
    assert!(matches!(error, Error::Quota(_)), "{error:?}");
}

#[tokio::test]
async fn a_webhook_that_is_down_waits() {
    let Some((plane, pods, ns)) = setup().await else { return };
    let closed = tiphys_loadtest::ports::Port::reserve().unwrap();
    let webhooks = json!({"metadata": {"name": ns}, "webhooks": [{
        "name": "down.example.com",
        "clientConfig": {"url": format!("https://{}", closed.address())},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }]});
    let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    plane.request(Method::POST, path, Some(&webhooks)).unwrap();
    let error = refusal(&pods, &ns).await;
    assert!(matches!(&error, Error::Unavailable(message) if message.contains("webhook")), "{error:?}");
}

#[tokio::test]
async fn a_watch_sees_only_the_unreleased_pods_of_its_slots_and_database() {
    let Some((_, pods, ns)) = setup().await else { return };
    let made = pods.create(&ns, &manifest("mine"), Slot(2), "db").await.unwrap();
    let mine = pods.get(&ns, "mine").await.unwrap();
    let mut watch = pods.watch(filter(&ns));
    assert_eq!(next(&mut watch).await, Watched::ListStarted);
    assert_eq!(next(&mut watch).await, Watched::Seen(mine.clone()));
    assert_eq!(next(&mut watch).await, Watched::ListEnded);

    pods.create(&ns, &manifest("other-slot"), Slot(3), "db").await.unwrap();
    pods.create(&ns, &manifest("other-database"), Slot(2), "other").await.unwrap();
    pods.start(&ns, &reference(&made)).await.unwrap();
    pods.release(&ns, &reference(&made)).await.unwrap();
    assert!(matches!(next(&mut watch).await, Watched::Seen(pod) if pod.uid == mine.uid && !pod.gated));
    assert!(matches!(next(&mut watch).await, Watched::Left(pod) if pod.uid == mine.uid));
}

#[tokio::test]
async fn a_watch_outlives_a_restart_of_the_api_server() {
    let Some(plane) = ControlPlane::for_test() else { return };
    let pods = Kubernetes::connect(Some(&plane.kubeconfig(CONTROLLER))).await.unwrap();
    let mut watch = pods.watch(filter("default"));
    while next(&mut watch).await != Watched::ListEnded {}

    plane.kill();
    let unconnected = Kubernetes::connect(Some(&plane.kubeconfig(CONTROLLER))).await.unwrap();
    let unsent = unconnected.create("default", &manifest("a"), Slot(1), "db").await;
    assert!(matches!(unsent, Err(Error::Unavailable(_))), "{unsent:?}");

    plane.restart().unwrap();
    let created = unconnected.create("default", &manifest("a"), Slot(1), "db").await.unwrap();
    while !matches!(next(&mut watch).await, Watched::Seen(pod) if pod.uid == created.uid) {}
}
