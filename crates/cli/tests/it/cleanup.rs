//! TTLs, claims, disruption budgets, events, artifact GC and the archive's retention, on a real API server
//! and PostgreSQL, with a scripted kubelet.

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::stack::Stack;

use crate::rig::builder;

/// A workflow of one pod, with more fields in its spec.
pub fn workflow(name: &str, mut spec: Value) -> Value {
    if spec["entrypoint"].is_null() {
        spec["entrypoint"] = "main".into();
    }
    spec["templates"] = json!([{"name": "main", "container": {"image": "busybox", "command": ["true"]}}]);
    json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": name}, "spec": spec})
}

fn claims(size: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!([{"metadata": {"name": "work"}, "spec": spec}])
}

/// One field of each object in a collection of the stack's namespace.
fn fields(stack: &Stack, group: &str, plural: &str, pointer: &str) -> Result<Vec<Value>> {
    let list = stack.api().get(&format!("{group}/namespaces/{}/{plural}", stack.namespace()))?;
    Ok(list["items"].as_array().into_iter().flatten().filter_map(|it| it.pointer(pointer).cloned()).collect())
}

fn wait_for_sql(stack: &Stack, query: &str, expected: &str) -> Result<()> {
    stack.wait_for(&format!("{query} gives {expected}"), || {
        Ok((stack.sql(query)?.trim() == expected).then_some(()))
    })
}

#[test]
fn claim_is_kept_for_a_retry_and_the_budget_is_made_again() -> Result<()> {
    let Some(stack) = builder().lease_seconds(2).script(|_| Script::exit(1)).start() else { return Ok(()) };
    let claim_uids = || fields(&stack, "/api/v1", "persistentvolumeclaims", "/metadata/uid");
    let budgets = || fields(&stack, "/apis/policy/v1", "poddisruptionbudgets", "/metadata/name");
    let listed =
        || anyhow::Ok(stack.api().get(&stack.workflow_path("w"))?["status"]["persistentVolumeClaims"].take());
    let spec = json!({
        "volumeClaimTemplates": claims("1Gi"),
        "podDisruptionBudget": {"minAvailable": 9},
        "ttlStrategy": {"secondsAfterFailure": 3600},
    });
    stack.create(workflow("w", spec))?;
    stack.wait_for_phase("w", "Failed")?;
    wait_for_sql(&stack, "SELECT kind FROM chores", "expire")?;
    let first = claim_uids()?;
    assert_eq!((first.len(), budgets()?.len()), (1, 0));
    assert_eq!(listed()?, json!([{"name": "work", "persistentVolumeClaim": {"claimName": "w-work"}}]));

    stack.kubelet().set_script(|_| Script::hold());
    stack.tiphys(&["retry", "w"])?;
    stack.wait_until("the pod runs", || stack.kubelet().running() == 1)?;
    // The failed generation's TTL passes, and a leader that never saw it does the rest.
    stack.sql("UPDATE chores SET due_at = 0")?;
    stack.coordinator(0).restart()?;
    assert_eq!((claim_uids()?, budgets()?), (first, vec!["w".into()]));
    stack.kubelet().release_all();
    stack.wait_for_phase("w", "Succeeded")?;
    stack.wait_for("both are deleted", || {
        Ok((claim_uids()?.is_empty() && budgets()?.is_empty()).then_some(()))
    })?;
    assert_eq!(listed()?, Value::Null);

    let reasons = || fields(&stack, "/api/v1", "events", "/reason");
    for reason in ["WorkflowRunning", "WorkflowFailed", "WorkflowNodeFailed", "WorkflowSucceeded"] {
        stack.wait_for(reason, || Ok(reasons()?.contains(&reason.into()).then_some(())))?;
    }
    stack.check().map(drop)
}

#[test]
fn rejected_claim_fails_its_workflow_and_a_full_quota_only_delays() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    stack.create(workflow("bad", json!({"volumeClaimTemplates": claims("0")})))?;
    let message = stack.wait_for_phase("bad", "Error")?.status.message;
    assert!(
        message.starts_with("spec.volumeClaimTemplates[0]: cannot create the PersistentVolumeClaim bad-work"),
        "{message}"
    );

    let none = json!({"persistentvolumeclaims": "0"});
    stack.create(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": none}}))?;
    let quota = format!("/api/v1/namespaces/{}/resourcequotas/q", stack.namespace());
    stack.api().patch(&format!("{quota}/status"), &json!({"status": {"hard": none, "used": none}}))?;
    let probe = json!({"metadata": {"name": "probe"}, "spec": claims("1Gi")[0]["spec"]});
    let dry_run = format!("/api/v1/namespaces/{}/persistentvolumeclaims?dryRun=All", stack.namespace());
    stack.wait_until("the quota is in force", || stack.api().create(&dry_run, &probe).is_err())?;
    stack.create(workflow("patient", json!({"volumeClaimTemplates": claims("1Gi")})))?;
    stack.wait_for_workflow("patient", "says why it waits", |it| {
        it.status.message.contains("exceeded quota")
    })?;
    stack.api().delete(&quota)?;
    stack.wait_for_phase("patient", "Succeeded")?;
    assert_eq!(stack.check()?.pods_ran, 1);
    Ok(())
}

#[test]
fn ttl_deletes_the_object_and_no_retention_leaves_no_row_of_it() -> Result<()> {
    let Some(stack) = builder().coordinator_flags(["--archive-retention", "0"]).start() else {
        return Ok(());
    };
    stack.create(workflow("kept", json!({"ttlStrategy": {"secondsAfterFailure": 0}})))?;
    stack.create(workflow("brief", json!({"ttlStrategy": {"secondsAfterSuccess": 3600}})))?;
    stack.wait_for_phase("kept", "Succeeded")?;
    wait_for_sql(&stack, "SELECT kind FROM chores", "expire")?;
    // More than one batch of them.
    stack.sql(
        "INSERT INTO parcels SELECT run, n::text, 'upload', '' FROM chores, generate_series(1, 120) AS n",
    )?;
    stack.sql("UPDATE chores SET due_at = 0")?;
    wait_for_sql(&stack, "SELECT name FROM runs UNION ALL SELECT 'purging' FROM purges", "kept")?;
    for table in ["nodes", "shards", "parcels", "run_labels", "samples", "chores"] {
        let strays =
            stack.sql(&format!("SELECT COUNT(*) FROM {table} WHERE run NOT IN (SELECT id FROM runs)"))?;
        assert_eq!(strays.trim(), "0", "{table}");
    }
    assert_eq!(Vec::from_iter(stack.workflows()?.iter().map(|it| &it.metadata.name)), ["kept"]);
    stack.check().map(drop)
}

#[test]
fn artifacts_go_on_completion_or_on_deletion_as_each_says() -> Result<()> {
    use std::sync::{Arc, Mutex};

    // Stands in for S3, and keeps each request's line and body: a delete may name its key in either.
    let requests = Arc::new(Mutex::new(String::new()));
    let runtime = tokio::runtime::Runtime::new()?;
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    let (endpoint, log) = (listener.local_addr()?.to_string(), requests.clone());
    let answer = move |uri: axum::http::Uri, headers: axum::http::HeaderMap, body: String| async move {
        *log.lock().unwrap() += &format!("{uri} {:?} {body}\n", headers["authorization"]);
        "<DeleteResult><Deleted><Key>any</Key></Deleted></DeleteResult>"
    };
    runtime.spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());

    let artifacts = [("early", "OnWorkflowCompletion"), ("late", ""), ("kept", "Never")].map(|(name, strategy)| {
        let secret = json!({"name": "s3", "key": "word"});
        let s3 = json!({"endpoint": endpoint, "insecure": true, "bucket": "b", "key": format!("{name}.tgz"),
            "accessKeySecret": secret, "secretKeySecret": secret});
        json!({"name": name, "path": "/tmp/out", "s3": s3, "artifactGC": {"strategy": strategy}})
    });
    let mut report = tiphys_model::exec::Report::default();
    report.outputs.artifacts = serde_json::from_value(json!(artifacts))?;
    let script = move |_: &_| Script { message: Some(report.to_message()), ..Script::default() };
    let Some(stack) = builder().script(script).start() else { return Ok(()) };
    stack.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": {"word": "tester"}}))?;
    let mut object = workflow("w", json!({"artifactGC": {"strategy": "OnWorkflowDeletion"}}));
    object["spec"]["templates"][0]["outputs"] = json!({"artifacts": artifacts});
    stack.create(object)?;
    stack.wait_for_phase("w", "Succeeded")?;
    let deleted = || ["early.tgz", "late.tgz", "kept.tgz"].map(|key| requests.lock().unwrap().contains(key));

    wait_for_sql(&stack, "SELECT kind FROM chores", "deletion_artifacts")?;
    assert_eq!(deleted(), [true, false, false]);
    stack.api().delete(&stack.workflow_path("w"))?;
    wait_for_sql(&stack, "SELECT COUNT(*) FROM chores", "0")?;
    assert_eq!(deleted(), [true, true, false]);
    assert!(requests.lock().unwrap().contains("Credential=tester/"));
    stack.check().map(drop)
}
