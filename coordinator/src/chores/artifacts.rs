//! `artifactGC`: deleting a finished run's output artifacts from their repositories.
//!
//! The leader does it itself, with the Secrets that the artifact names in the workflow's namespace. Its
//! own identity is lent only for the repository that the operator configured, never for one that a
//! workflow chose.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Map, Value};
use tiphys_cluster::{Kind, found};
use tiphys_engine::Program;
use tiphys_executor::Bucket;
use tiphys_lang::plan::Plan;
use tiphys_model::{Artifact, Run, exec};
use tiphys_store::{Among, Chore, NodeKind, NodeScan};

use super::object::text;
use super::owed::Progress;
use crate::term::Term;
use crate::trouble::Result;

const NODES_A_PAGE: usize = 500;
const DELETES_AT_ONCE: usize = 16;
/// For one artifact, which may be a folder of many objects. What is deleted stays so for the next try.
const PATIENCE: Duration = Duration::from_secs(120);
/// The fields that name credentials, and those that name other Secrets that a delete needs.
const CREDENTIALS: [&str; 4] =
    ["accessKeySecret", "secretKeySecret", "serviceAccountKeySecret", "accountKeySecret"];
const OTHER_SECRETS: [&str; 2] = ["sessionTokenSecret", "caSecret"];

/// A repository's fields, without a key.
type Place = Map<String, Value>;

fn chore_for(strategy: &str) -> Option<Chore> {
    match strategy {
        "OnWorkflowCompletion" => Some(Chore::CompletionArtifacts),
        "OnWorkflowDeletion" => Some(Chore::DeletionArtifacts),
        _ => None,
    }
}

/// The artifact's own strategy, or else the workflow's.
fn chore_of(plan: &Plan, artifact: &Artifact) -> Option<Chore> {
    let own = artifact.fields.get("artifactGC").map(|gc| text(&gc["strategy"])).filter(|own| !own.is_empty());
    chore_for(own.unwrap_or(text(&plan.spec["artifactGC"]["strategy"])))
}

/// The chores that a run of this plan may be owed.
pub(super) fn chores(plan: &Plan) -> impl Iterator<Item = Chore> {
    let declared = plan.templates.iter().flat_map(|template| &template.outputs.artifacts);
    let mut named: Vec<_> = declared.map(|artifact| chore_of(plan, artifact)).collect();
    named.push(chore_for(text(&plan.spec["artifactGC"]["strategy"])));
    Chore::ALL.into_iter().filter(move |chore| named.contains(&Some(*chore)))
}

/// Where an artifact is, if that is somewhere with keys: the kind of repository, the repository, the key.
fn locate(artifact: &Artifact, repository: Option<&Value>) -> Option<(&'static str, Place, String)> {
    let (kind, mut place) = exec::locate(artifact, repository)?;
    let key = place.remove(exec::key_field(kind)?)?;
    // It concerns objects, and its key is a Secret that a delete has no need of.
    place.remove("encryptionOptions");
    Some((kind, place, text(&key).into()))
}

/// Whether reaching this place would take the coordinator's identity somewhere that a user has chosen.
fn borrows_identity(kind: &str, place: &Place, configured: Option<&Value>) -> bool {
    let names_secret = |field: &str| place.get(field).is_some_and(Value::is_object);
    let has_own = match kind {
        "s3" => names_secret("accessKeySecret") && names_secret("secretKeySecret"),
        "gcs" => names_secret("serviceAccountKeySecret"),
        _ => names_secret("accountKeySecret"),
    };
    let is_configured = configured.and_then(|repository| repository[kind].as_object()).is_some_and(|home| {
        ["endpoint", "bucket", "container", "region", "insecure", "caSecret"]
            .iter()
            .all(|&it| home.get(it) == place.get(it))
    });
    !has_own && !is_configured
}

pub(super) async fn collect(term: &Term, run: &Run, program: &Program, chore: Chore) -> Result<Progress> {
    let mut scan = NodeScan { kind: Some(NodeKind::Pod), ..NodeScan::all(run.id, Among::All) };
    let mut progress = Progress::Done;
    loop {
        let page = term.store.scan_nodes(&scan, NODES_A_PAGE).await?;
        // A retry needs what is left, and may write to the same keys.
        if term.store.run(run.id).await?.is_none_or(|latest| latest.generation != run.generation) {
            return Ok(Progress::Done);
        }
        let mut groups = BTreeMap::<String, (&str, Place, Vec<(String, bool)>)>::new();
        let artifacts = page.nodes.iter().flat_map(|node| &node.data.outputs.artifacts);
        for artifact in artifacts.filter(|artifact| chore_of(&program.plan, artifact) == Some(chore)) {
            if let Some((kind, place, key)) =
                locate(artifact, program.spec.settings.artifact_repository.as_ref())
            {
                let is_unpacked =
                    artifact.fields.get("archive").is_some_and(|archive| !archive["none"].is_null());
                let group = groups.entry(format!("{kind}{}", Value::from(place.clone())));
                group.or_insert((kind, place, Vec::new())).2.push((key, is_unpacked));
            }
        }
        for (kind, place, keys) in groups.into_values() {
            match delete(term, run, kind, place, keys).await? {
                Progress::Done => {}
                hopeless @ Progress::Hopeless(_) => progress = hopeless,
                failed => return Ok(failed),
            }
        }
        if page.next.is_none() {
            return Ok(progress);
        }
        scan.after = page.next;
    }
}

/// Each key comes with whether it may be a folder.
async fn delete(
    term: &Term,
    run: &Run,
    kind: &str,
    place: Place,
    keys: Vec<(String, bool)>,
) -> Result<Progress> {
    if borrows_identity(kind, &place, term.config.settings.artifact_repository.as_ref()) {
        let cause = "names no Secret with credentials, and is not in the coordinator's own repository";
        return Ok(Progress::Hopeless(format!("the {kind} artifact {} {cause}", keys[0].0)));
    }
    let mut secrets = Vec::new();
    for selector in CREDENTIALS.iter().chain(&OTHER_SECRETS).filter_map(|field| place.get(*field)) {
        let (name, key) = (text(&selector["name"]), text(&selector["key"]));
        let secret = found(term.objects.get(Kind::Secret, &run.namespace, name).await)?;
        // Even an optional one: without it the store would fall back on our own identity.
        let Some(value) = secret.and_then(|secret| decode(&secret["data"][key])) else {
            return Ok(Progress::Failed(format!(
                "the key {key} of the Secret {name} is missing, or is not text"
            )));
        };
        secrets.push((selector.clone(), value));
    }
    let secret =
        |selector: &Value| Ok(secrets.iter().find(|(known, _)| known == selector).map(|it| it.1.clone()));
    // The server's own words stay in the log: the endpoint is the user's choice, and the network is ours.
    let failed = |error: String| {
        tracing::warn!(namespace = run.namespace, workflow = run.name, error, "cannot delete an artifact");
        Progress::Failed(format!(
            "the {kind} repository did not delete an artifact: the coordinator's log says why"
        ))
    };
    let bucket = match Bucket::open_with(kind, &place.into(), &secret, term.config.artifact_folder.clone()) {
        Ok(bucket) => Arc::new(bucket),
        Err(error) => return Ok(failed(format!("{error:#}"))),
    };
    let deletes = keys.into_iter().map(|(key, is_folder)| {
        let bucket = bucket.clone();
        async move {
            let deleted = tokio::time::timeout(PATIENCE, bucket.delete(&key, is_folder)).await;
            deleted.map_err(|_| format!("{key}: no answer"))?.map_err(|error| format!("{key}: {error:#}"))
        }
    });
    let mut results = futures::stream::iter(deletes).buffer_unordered(DELETES_AT_ONCE);
    while let Some(result) = results.next().await {
        if let Err(error) = result {
            return Ok(failed(error));
        }
    }
    Ok(Progress::Done)
}

fn decode(data: &Value) -> Option<String> {
    use base64::Engine;
    String::from_utf8(base64::engine::general_purpose::STANDARD.decode(data.as_str()?).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn artifact(fields: Value) -> Artifact {
        Artifact { name: "a".into(), fields: fields.as_object().cloned().unwrap() }
    }

    #[test]
    fn artifacts_own_strategy_comes_before_the_workflows() {
        let plan =
            Plan { spec: json!({"artifactGC": {"strategy": "OnWorkflowDeletion"}}), ..Plan::default() };
        for (own, expected) in [
            ("", Some(Chore::DeletionArtifacts)),
            ("OnWorkflowCompletion", Some(Chore::CompletionArtifacts)),
            ("Never", None),
        ] {
            assert_eq!(chore_of(&plan, &artifact(json!({"artifactGC": {"strategy": own}}))), expected);
        }
        assert_eq!(chores(&Plan::default()).count(), 0);
    }

    #[test]
    fn own_identity_is_lent_only_for_the_configured_repository() {
        let configured = json!({"s3": {"endpoint": "store.test", "bucket": "ours"}});
        let secret = json!({"name": "s", "key": "k"});
        for (s3, borrows) in [
            (json!({"key": "k"}), false),
            (json!({"key": "k", "bucket": "theirs"}), true),
            (json!({"key": "k", "endpoint": "other.test", "bucket": "ours"}), true),
            (json!({"key": "k", "bucket": "theirs", "accountKeySecret": secret}), true),
            (
                json!({"key": "k", "bucket": "theirs", "accessKeySecret": secret, "secretKeySecret": secret}),
                false,
            ),
        ] {
            let (kind, place, _) = locate(&artifact(json!({"s3": s3})), Some(&configured)).unwrap();
            assert_eq!(borrows_identity(kind, &place, Some(&configured)), borrows, "{s3}");
        }
    }
}
