//! TTLs, claims, disruption budgets, events, artifact GC and the archive's retention, on a real API server
//! and PostgreSQL, with a scripted kubelet.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::s3::BUCKET;
use tiphys_loadtest::stack::Stack;
use tiphys_loadtest::storage::{Kind, Storage};
use tiphys_model::exec::{Report, Task};

use crate::rig::{builder, wait_for_running_pods};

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
        message.starts_with("pvc create error: spec.volumeClaimTemplates[0]: cannot create the"),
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
fn ttl_that_is_added_or_edited_after_admission_holds() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    let ttl = |seconds: u32| json!({"ttlStrategy": {"secondsAfterCompletion": seconds}});
    let edit =
        |name: &str, spec: Value| stack.api().patch(&stack.workflow_path(name), &json!({"spec": spec}));
    let wait_for_only = |left: &[&str]| {
        stack.wait_for(&format!("only {left:?} are left"), || {
            Ok(stack.workflows()?.iter().map(|it| &it.metadata.name).eq(left).then_some(()))
        })
    };
    let admitted = [
        ("early", json!({})),
        ("late", json!({})),
        ("lengthened", ttl(0)),
        ("removed", ttl(0)),
        ("shortened", ttl(3600)),
    ];
    for (name, spec) in admitted {
        stack.create(workflow(name, spec))?;
    }
    wait_for_running_pods(&stack, 5)?;
    edit("early", ttl(0))?;
    edit("lengthened", ttl(3600))?;
    edit("removed", json!({"ttlStrategy": null}))?;
    stack.kubelet().release_all();
    wait_for_only(&["late", "lengthened", "removed", "shortened"])?;
    wait_for_sql(&stack, "SELECT COUNT(*) FROM runs WHERE planned = generation", "5")?;

    edit("shortened", ttl(1))?;
    wait_for_only(&["late", "lengthened", "removed"])?;
    stack.coordinator(0).terminate()?;
    edit("late", ttl(1))?;
    stack.coordinator(0).restart()?;
    wait_for_only(&["lengthened", "removed"])?;
    stack.check().map(drop)
}

/// A workflow whose one pod says that it uploaded these artifacts, and is held until it is released.
fn uploader(stack: &Stack, name: &str, artifacts: Vec<Value>) -> Result<()> {
    let mut report = Report::default();
    report.outputs.artifacts = serde_json::from_value(json!(artifacts))?;
    stack.kubelet().set_script(move |_| Script { message: Some(report.to_message()), ..Script::hold() });
    let mut object = workflow(name, json!({"artifactGC": {"strategy": "OnWorkflowDeletion"}}));
    object["spec"]["templates"][0]["outputs"] = json!({"artifacts": artifacts});
    stack.create(object)?;
    wait_for_running_pods(stack, 1)
}

fn mark_of(stack: &Stack, pod: &str) -> Result<String> {
    Task::of_pod(&stack.api().get(&stack.pod_path(pod))?)
        .and_then(|task| task.mark)
        .context("the pod has no mark")
}

fn output(mut location: Value, name: &str, archive: &str, strategy: &str) -> Value {
    (location["name"], location["path"]) = (name.replace(['/', '.'], "-").into(), "/tmp/out".into());
    (location["archive"], location["artifactGC"]) = (json!({archive: {}}), json!({"strategy": strategy}));
    location
}

fn artifact_gc_deletes_what_the_run_uploaded_and_nothing_else(kind: Kind) -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    let Some(storage) = Storage::start(kind, Ipv4Addr::LOCALHOST.into())? else { return Ok(()) };
    stack.create(storage.secret())?;
    let artifacts = [
        ("early.tgz", "tar", "OnWorkflowCompletion"),
        ("late.tgz", "tar", ""),
        ("replaced.tgz", "tar", ""),
        ("reports", "none", ""),
        ("reports/kept.csv", "none", "Never"),
        ("team-b", "none", ""),
    ];
    let artifacts = artifacts.map(|(key, archive, strategy)| output(storage.at(key), key, archive, strategy));
    uploader(&stack, "w", artifacts.into())?;
    let ours = mark_of(&stack, "w")?;
    let objects = [
        ("early.tgz", Some(format!("{ours}OnWorkflowCompletion"))),
        ("late.tgz", Some(ours.clone())),
        ("reports/sub/today.csv", Some(ours.clone())),
        ("reports/kept.csv", Some(format!("{ours}Never"))),
        ("replaced.tgz", Some("anotherrun".into())),
        ("reports/last-year.csv", None),
        ("team-b/model", None),
    ];
    objects.iter().try_for_each(|(key, mark)| storage.put(key, "x", mark.as_deref()))?;
    let gone = || {
        objects.iter().map(|it| it.0).filter(|key| storage.get(key).unwrap().is_none()).collect::<Vec<_>>()
    };
    stack.kubelet().release_all();
    stack.wait_for_phase("w", "Succeeded")?;

    wait_for_sql(&stack, "SELECT kind FROM chores", "deletion_artifacts")?;
    assert_eq!(gone(), ["early.tgz"]);
    stack.api().delete(&stack.workflow_path("w"))?;
    wait_for_sql(&stack, "SELECT COUNT(*) FROM chores", "0")?;
    assert_eq!(gone(), ["early.tgz", "late.tgz", "reports/sub/today.csv"]);
    stack.check().map(drop)
}

#[test]
fn artifact_gc_in_s3() -> Result<()> {
    artifact_gc_deletes_what_the_run_uploaded_and_nothing_else(Kind::S3)
}

#[test]
fn artifact_gc_in_gcs() -> Result<()> {
    artifact_gc_deletes_what_the_run_uploaded_and_nothing_else(Kind::Gcs)
}

#[test]
fn artifact_gc_in_azure() -> Result<()> {
    artifact_gc_deletes_what_the_run_uploaded_and_nothing_else(Kind::Azure)
}

#[test]
fn artifact_gc_in_oss() -> Result<()> {
    artifact_gc_deletes_what_the_run_uploaded_and_nothing_else(Kind::Oss)
}

fn wait_for_event(stack: &Stack, words: &str) -> Result<()> {
    stack.wait_for(&format!("an event says {words}"), || {
        let messages = fields(stack, "/api/v1", "events", "/message")?;
        Ok(messages.iter().any(|message| message.to_string().contains(words)).then_some(()))
    })
}

#[test]
fn artifact_gc_of_a_run_without_marks_spares_whatever_may_be_anothers() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    let Some(storage) = Storage::start(Kind::Gcs, Ipv4Addr::LOCALHOST.into())? else { return Ok(()) };
    stack.create(storage.secret())?;
    let artifacts = [("own.tgz", "tar"), ("w/out", "none"), ("replaced.tgz", "tar"), ("reports", "none")];
    uploader(&stack, "w", artifacts.map(|(key, archive)| output(storage.at(key), key, archive, "")).into())?;
    let keys = ["own.tgz", "w/out/a", "replaced.tgz", "reports/a"];
    keys.iter().try_for_each(|key| storage.put(key, "x", None))?;
    stack.kubelet().release_all();
    stack.wait_for_phase("w", "Succeeded")?;
    wait_for_sql(&stack, "SELECT kind FROM chores", "deletion_artifacts")?;
    // As 0.1.0 stored it.
    let spec = "convert_from(spec, 'UTF8')::jsonb #- '{settings,executor_version}'";
    stack.sql(&format!("UPDATE runs SET spec = convert_to(({spec})::text, 'UTF8')"))?;
    std::thread::sleep(Duration::from_secs(2));
    storage.put("replaced.tgz", "another's", None)?;

    stack.api().delete(&stack.workflow_path("w"))?;
    wait_for_sql(&stack, "SELECT COUNT(*) FROM chores", "0")?;
    assert_eq!(keys.map(|key| storage.get(key).unwrap().is_some()), [false, false, true, true]);
    wait_for_event(&stack, "gs://my-bucket/reports: Tiphys 0.1.0 did not record")
}

#[test]
fn artifact_gc_and_archived_logs_use_the_coordinators_identity_only_when_it_is_told_to() -> Result<()> {
    let Some(storage) = Storage::start(Kind::S3, Ipv4Addr::LOCALHOST.into())? else { return Ok(()) };
    let keys = storage.secret()["stringData"].take();
    let endpoint = storage.at("")["s3"]["endpoint"].take();
    let repository =
        json!({"s3": {"endpoint": endpoint, "insecure": true, "bucket": BUCKET, "useSDKCreds": true}});
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, repository.to_string())?;

    for lends in [false, true] {
        let flags =
            [format!("--artifact-repository={}", file.path().display()), "--use-cloud-identity".into()];
        let builder = builder().coordinator_flags(&flags[..=usize::from(lends)]);
        let builder = builder.env("AWS_ACCESS_KEY_ID", keys["id"].as_str().unwrap());
        let Some(stack) = builder.env("AWS_SECRET_ACCESS_KEY", keys["key"].as_str().unwrap()).start() else {
            return Ok(());
        };
        let packed = output(json!({"s3": {"key": "a"}}), "a", "tar", "OnWorkflowCompletion");
        uploader(&stack, "w", vec![packed, output(json!({"s3": {"key": "log"}}), "main-logs", "none", "")])?;
        let mark = mark_of(&stack, "w")?;
        storage.put("a", "x", Some(&format!("{mark}OnWorkflowCompletion")))?;
        storage.put("log", "its own line", Some(&mark))?;
        stack.kubelet().release_all();
        wait_for_sql(&stack, "SELECT kind FROM chores", "deletion_artifacts")?;
        assert_eq!(storage.get("a")?.is_none(), lends);

        stack.api().delete(&stack.pod_path("w"))?;
        stack.wait_for("its pod is gone", || Ok(stack.pods()?.is_empty().then_some(())))?;
        let logs = || stack.run(stack.tiphys_command()?, &["logs", "w"]).map(|ran| ran.stdout + &ran.stderr);
        if lends {
            assert!(logs()?.contains("its own line"), "{}", logs()?);
            // A pod may name any key as its log.
            storage.put("log", "another's line", Some("anotherrun"))?;
            assert!(logs()?.contains("the repository does not have it"), "{}", logs()?);
        } else {
            assert!(logs()?.contains("may not use its own cloud identity"), "{}", logs()?);
            wait_for_event(&stack, "may not use its own cloud identity")?;
        }
    }
    Ok(())
}
