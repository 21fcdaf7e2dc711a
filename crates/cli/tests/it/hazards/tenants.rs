//! Two namespaces under one Tiphys: what each may learn of the other.

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::api::workflows_path;
use tiphys_loadtest::stack::{Stack, parse_manifest};

use crate::rig::{builder, why, workflow};

/// Its output is its own word, unless the cache has another under the same key.
const MEMOIZED: &str = "
  templates:
  - name: main
    memoize: {key: same, cache: {configMap: {name: words}}}
    steps: [[{name: nothing, template: work, when: 'false'}]]
    outputs: {parameters: [{name: word, valueFrom: {expression: '\"WORD\"'}}]}";

const HOLDS_THE_LOCK: &str = "
  synchronization: {mutexes: [{name: one, namespace: common}]}
  templates:
  - {name: main, suspend: {}}";

fn wait_for_status(stack: &Stack, namespace: &str, name: &str, holds: fn(&Value) -> bool) -> Result<Value> {
    let path = format!("{}/{name}", workflows_path(namespace));
    stack.wait_for(&format!("{path} is there"), || {
        Ok(Some(stack.api().get(&path)?["status"].take()).filter(holds))
    })
}

fn memoized_word(stack: &Stack, namespace: &str, word: &str) -> Result<Value> {
    stack
        .create_in(namespace, parse_manifest(&workflow(word, &MEMOIZED.replace("WORD", word)))?.remove(0))?;
    let mut status = wait_for_status(stack, namespace, word, |status| status["finishedAt"].is_string())?;
    Ok(status["nodes"][word]["outputs"]["parameters"][0]["value"].take())
}

#[test]
fn each_namespace_has_its_own_caches_unless_the_operator_shares_them() -> Result<()> {
    let Some(mut stack) = builder().all_namespaces().start() else { return Ok(()) };
    let controllers = stack.namespace().to_owned();
    let [a, b] = [stack.control_plane().create_namespace()?, stack.control_plane().create_namespace()?];
    // As it is left where caches were shared: nothing says whose it is.
    let outputs = json!({"parameters": [{"name": "word", "value": "old"}]});
    let entry = json!({"nodeID": "n", "outputs": outputs, "creationTimestamp": "2020-09-21T18:12:56Z"});
    stack.create(json!({
        "apiVersion": "v1", "kind": "ConfigMap", "data": {"same": entry.to_string()},
        "metadata": {"name": "words", "labels": {tiphys_model::labels::CONFIGMAP_TYPE: "Cache"}},
    }))?;

    assert_eq!(memoized_word(&stack, &a, "first")?, "first");
    assert_eq!(memoized_word(&stack, &b, "second")?, "second");
    assert_eq!(memoized_word(&stack, &a, "third")?, "first");
    assert_eq!(memoized_word(&stack, &controllers, "fourth")?, "fourth");

    stack.coordinator_mut(0).set_env("TIPHYS_SHARED_CACHES", "true");
    stack.coordinator(0).restart()?;
    assert_eq!(memoized_word(&stack, &b, "fifth")?, "fourth");
    stack.check().map(drop)
}

#[test]
fn the_holder_of_a_lock_is_named_only_to_those_who_may_get_it() -> Result<()> {
    let Some(stack) = builder().all_namespaces().start() else { return Ok(()) };
    let theirs = stack.control_plane().create_namespace()?;
    stack.create_in(&theirs, parse_manifest(&workflow("merger-plans", HOLDS_THE_LOCK))?.remove(0))?;
    wait_for_status(&stack, &theirs, "merger-plans", |it| {
        it["synchronization"]["mutex"]["holding"].is_array()
    })?;
    stack.submit(&workflow("waiter", HOLDS_THE_LOCK))?;
    assert!(why(&stack, "waiter", "Lock")?.contains(&format!("{theirs}/merger-plans")));

    stack.kubectl(&["create", "rolebinding", "own", "--clusterrole=cluster-admin", "--user=stranger"])?;
    let token = stack.control_plane().token("stranger");
    let mut shown = wait_for_status(&stack, stack.namespace(), "waiter", |status| {
        status["synchronization"]["mutex"]["waiting"].is_array()
    })?
    .to_string();
    for command in ["why", "get"] {
        let ask = || stack.tiphys(&[command, "waiter", "-o", "json", "--token", &token]).map(Some);
        shown += &stack.wait_for("the role is granted", ask)?;
    }
    assert!(shown.contains("is held by a workflow that you may not get"), "{shown}");
    assert!(!shown.contains("merger-plans") && !shown.contains(&theirs), "{shown}");
    Ok(())
}
