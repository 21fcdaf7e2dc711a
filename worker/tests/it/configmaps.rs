//! Parameters and caches, in the ConfigMaps that Argo reads and writes.

use serde_json::{Value, json};
use tiphys_cluster::{Kind, Objects};
use tiphys_model::{Phase, labels};

use crate::rig::Rig;

async fn rig_with(kind: &str, data: Value) -> Rig {
    let rig = Rig::new(None).await;
    rig.pods.cluster().quick = true;
    let map = json!({"metadata": {"name": "given", "labels": {labels::CONFIGMAP_TYPE: kind}}, "data": data});
    rig.objects.create(Kind::ConfigMap, "default", &map).await.unwrap();
    rig.start_owner("a").await;
    rig
}

fn one_pod(field: &str, value: Value) -> Value {
    let container = json!({"image": "busybox", "command": ["true"]});
    json!({"entrypoint": "main", "templates": [{"name": "main", "container": container, field: value}]})
}

fn memoized(cache: &str, key: &str) -> Value {
    one_pod("memoize", json!({"key": key, "cache": {"configMap": {"name": cache}}}))
}

#[tokio::test]
async fn a_parameter_comes_only_from_a_labelled_configmap() {
    let reference = json!({"configMapKeyRef": {"name": "given", "key": "k"}});
    let spec = one_pod("inputs", json!({"parameters": [{"name": "p", "valueFrom": reference}]}));

    let rig = rig_with("Parameter", json!({"k": "v"})).await;
    let shard = rig.submit("reads", spec.clone()).await;
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    let nodes = rig.store.hosting().shard_nodes(shard).await.unwrap();
    assert_eq!(nodes[0].data.inputs.parameters[0].value.as_deref(), Some("v"));

    let rig = rig_with("Cache", json!({"k": "v"})).await;
    let ending = rig.ending(rig.submit("refused", spec).await).await;
    assert!(ending.phase == Phase::Error && ending.message.contains("needs to have the label"), "{ending:?}");
}

#[tokio::test]
async fn an_entry_that_argo_wrote_is_a_hit() {
    let entry = json!({
        "nodeID": "earlier-123",
        "outputs": {"parameters": [{"name": "answer", "value": "42", "valueFrom": {"path": "/tmp/a"}}]},
        "creationTimestamp": "2020-09-21T18:12:56Z",
        "lastHitTimestamp": null,
    });
    let rig = rig_with("Cache", json!({"k": entry.to_string()})).await;
    let shard = rig.submit("hit", memoized("given", "k")).await;
    assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);
    rig.assert_each_ran_once(0);
    let nodes = rig.store.hosting().shard_nodes(shard).await.unwrap();
    assert_eq!(nodes[0].data.outputs.parameters[0].value.as_deref(), Some("42"));
    let map = rig.objects.get(Kind::ConfigMap, "default", "given").await.unwrap();
    let touched: Value = serde_json::from_str(map["data"]["k"].as_str().unwrap()).unwrap();
    assert!(touched["lastHitTimestamp"].is_string() && touched["outputs"] == entry["outputs"], "{touched}");
}

#[tokio::test]
async fn a_cache_is_made_on_first_use_and_keeps_each_key() {
    let rig = rig_with("Cache", json!({})).await;
    for (name, key) in [("first", "a"), ("second", "b"), ("third", "a")] {
        assert_eq!(rig.ending(rig.submit(name, memoized("new", key)).await).await.phase, Phase::Succeeded);
    }
    rig.assert_each_ran_once(2);
}

#[tokio::test]
async fn a_full_configmap_takes_no_more_keys_and_deleting_it_still_clears_the_cache() {
    let full = json!({"old": "x".repeat(20_000)});
    let rig = rig_with("Cache", full.clone()).await;
    let run = async |name| {
        assert_eq!(rig.ending(rig.submit(name, memoized("given", "k")).await).await.phase, Phase::Succeeded)
    };
    run("miss").await;
    run("hit").await;
    rig.assert_each_ran_once(1);
    assert_eq!(rig.objects.get(Kind::ConfigMap, "default", "given").await.unwrap()["data"], full);

    rig.objects.delete(Kind::ConfigMap, "default", "given", &Default::default()).await.unwrap();
    run("cleared").await;
    run("hit-again").await;
    rig.assert_each_ran_once(2);
}
