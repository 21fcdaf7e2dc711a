//! Reads the log that `archiveLogs` kept, for a pod that is gone.
//!
//! A node's outputs are the pod's own word, so only the key is taken from them: the server talks to the
//! run's artifact repository and to nothing else. Its Secrets are read as the caller. Where the server's own
//! identity stands in for them, it gives out only what this run uploaded.

use std::collections::VecDeque;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tiphys_artifacts::{Access, Bucket, Identity, Location, Secrets};
use tiphys_cluster::{Kind, Logs, found};
use tiphys_engine::task::upload_mark;
use tiphys_model::Artifact;

use super::logs::MAX_LINE_BYTES;
use crate::call::Call;
use crate::error::{Code, Error, Result};
use crate::stream::LineBuffer;

/// The most of a log that `tail` keeps.
const MAX_TAIL_BYTES: usize = 16 << 20;

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Code::NotFound.because(format!("its pod is gone, and its archived log cannot be read: {cause}"))
}

fn withheld(error: tiphys_artifacts::Error) -> String {
    tracing::warn!(%error, "cannot read an archived log");
    error.summary()
}

pub async fn open(call: &Call, workflow: &Value, artifact: &Artifact, tail: Option<i64>) -> Result<Logs> {
    let settings =
        call.api.planned(workflow).await?.map(|it| it.program.spec.settings.clone()).unwrap_or_default();
    let location = settings.artifact_repository.as_ref().and_then(|repository| locate(artifact, repository));
    let location = location.ok_or_else(|| unreadable("it is not in the artifact repository"))?;
    let get =
        |name: String| async move { found(call.objects.get(Kind::Secret, &call.namespace, &name).await) };
    let secrets = Secrets::read(&location, get).await.map_err(unreadable)?;
    let identity =
        call.api.config.identity_repository.clone().map_or(Identity::Nowhere, Identity::Repository);
    let refused = |error| unreadable(withheld(error));
    let bucket = Bucket::open(&location, &secrets, &Access::of_server(identity)).map_err(refused)?;

    let missing = || unreadable(format!("{}: the repository does not have it", bucket.url(&location.key)));
    if bucket.uses_identity() {
        let ours = upload_mark(&settings).map(|mark| tiphys_artifacts::mark(&mark, artifact));
        let info = bucket.info(&location.key).await.map_err(refused)?;
        info.filter(|info| ours.is_some() && info.mark == ours).ok_or_else(missing)?;
    }
    let chunks = bucket.read(&location.key).await.map_err(refused)?.ok_or_else(missing)?;
    let mut chunks = chunks.map_err(|error| tiphys_cluster::Error::Unavailable(withheld(error))).boxed();
    let Some(tail) = tail.and_then(|tail| usize::try_from(tail).ok()) else { return Ok(chunks) };

    let _turn = call.api.limits.tails.take(call.caller(), 1).await;
    let (mut buffer, mut last, mut bytes) = (LineBuffer::new(MAX_LINE_BYTES), VecDeque::<String>::new(), 0);
    let size = |line: &String| size_of_val(line) + line.len();
    let mut keep = |line: String| {
        bytes += size(&line);
        last.push_back(line);
        while last.len() > tail || bytes > MAX_TAIL_BYTES {
            bytes -= last.pop_front().map_or(0, |line| size(&line));
        }
    };
    while let Some(chunk) = chunks.try_next().await? {
        buffer.push(&chunk).into_iter().for_each(&mut keep);
    }
    buffer.finish().into_iter().for_each(keep);
    let text: String = last.into_iter().map(|line| line + "\n").collect();
    Ok(stream::iter([Ok(text.into())]).boxed())
}

/// The artifact's key in the repository, unless the artifact says that it is elsewhere.
fn locate(artifact: &Artifact, repository: &Value) -> Option<Location> {
    let claimed = Location::of(artifact, Some(repository)).filter(|claimed| claimed.is_in(repository))?;
    Some(Location { bucket: repository[claimed.kind.field()].clone(), ..claimed })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_cannot_send_the_server_elsewhere() {
        let repository = json!({"s3": {"endpoint": "minio:9000", "bucket": "logs"}});
        let found = |place: Value| {
            let artifact: Artifact =
                serde_json::from_value(json!({"name": "main-logs", "s3": place})).unwrap();
            locate(&artifact, &repository).map(|location| location.key)
        };
        assert_eq!(found(json!({"key": "a/main.log"})).as_deref(), Some("a/main.log"));
        assert_eq!(found(json!({"key": "a/main.log", "bucket": "logs"})).as_deref(), Some("a/main.log"));
        assert_eq!(found(json!({"key": "a/main.log", "endpoint": "other:80"})), None);
    }
}
