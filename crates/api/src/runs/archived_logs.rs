//! Reads the log that `archiveLogs` kept, for a pod that is gone.
//!
//! A node's outputs are the pod's own word, so only the key is taken from them: the server talks to the
//! run's artifact repository and to nothing else. Its keys are read as the caller, and the server's own
//! cloud identity is never used.

use std::collections::VecDeque;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use serde_json::Value;
use tiphys_cluster::{Kind, Logs};
use tiphys_model::{Artifact, exec};

use super::logs::MAX_LINE_BYTES;
use crate::call::Call;
use crate::error::{Code, Error, Result};
use crate::stream::LineBuffer;

/// The most of a log that `tail` keeps.
const MAX_TAIL_BYTES: usize = 16 << 20;

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Code::NotFound.because(format!("its pod is gone, and its archived log cannot be read: {cause}"))
}

/// A repository's own words stay in our log: its address is the user's choice, and the network is ours.
fn withheld(error: object_store::Error) -> String {
    tracing::warn!(%error, "cannot read an archived log");
    match error {
        object_store::Error::NotFound { .. } => "the repository does not have it".into(),
        _ => "the repository did not give it, and the coordinator's log says why".into(),
    }
}

pub async fn open(call: &Call, workflow: &Value, artifact: &Artifact, tail: Option<i64>) -> Result<Logs> {
    let planned = call.api.planned(workflow).await?;
    let repository =
        planned.and_then(|it| it.program.spec.settings.artifact_repository.clone()).unwrap_or_default();
    let (kind, key) =
        locate(artifact, &repository).ok_or_else(|| unreadable("it is not in the artifact repository"))?;
    let path = object_path(key).ok_or_else(|| unreadable("its key is not valid"))?;
    let store = connect(call, kind, &repository[kind]).await?;
    let object = store.get(&path).await.map_err(|error| unreadable(withheld(error)))?;
    let mut chunks =
        object.into_stream().map_err(|cause| tiphys_cluster::Error::Unavailable(withheld(cause))).boxed();
    let Some(tail) = tail.and_then(|tail| usize::try_from(tail).ok()) else { return Ok(chunks) };

    let (mut buffer, mut last, mut bytes) = (LineBuffer::new(MAX_LINE_BYTES), VecDeque::<String>::new(), 0);
    let mut keep = |line: String| {
        bytes += line.len() + 1;
        last.push_back(line);
        while last.len() > tail || bytes > MAX_TAIL_BYTES {
            bytes -= last.pop_front().map_or(0, |line| line.len() + 1);
        }
    };
    while let Some(chunk) = chunks.try_next().await? {
        buffer.push(&chunk).into_iter().for_each(&mut keep);
    }
    buffer.finish().into_iter().for_each(keep);
    Ok(stream::iter(last).map(|line| Ok((line + "\n").into())).boxed())
}

/// The kind of the repository and the artifact's key in it, unless the artifact says that it is elsewhere.
fn locate<'a>(artifact: &'a Artifact, repository: &Value) -> Option<(&'static str, &'a str)> {
    let kind = ["s3", "gcs", "azure"].into_iter().find(|kind| repository[kind].is_object())?;
    let place = artifact.fields.get(kind)?;
    let agrees = |field: &&str| place[field].is_null() || place[field] == repository[kind][field];
    ["endpoint", "bucket", "container"]
        .iter()
        .all(agrees)
        .then_some((kind, place[exec::key_field(kind)?].as_str()?))
}

/// Where the executor writes a key. `Path::from` would escape characters such as `~` and `é`, and miss it.
fn object_path(key: &str) -> Option<Path> {
    let parts: Vec<&str> = key.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    Path::parse(parts.join("/")).ok()
}

async fn connect(call: &Call, kind: &str, place: &Value) -> Result<Box<dyn ObjectStore>> {
    let text = |field: &str| place[field].as_str().filter(|text| !text.is_empty());
    let secret = async |field: &str| {
        let (Some(name), Some(key)) = (place[field]["name"].as_str(), place[field]["key"].as_str()) else {
            return Err(unreadable(format!("the repository has no {field}")));
        };
        let secret = call.objects.get(Kind::Secret, &call.namespace, name).await.map_err(unreadable)?;
        let bytes = base64::Engine::decode(
            &base64::prelude::BASE64_STANDARD,
            secret["data"][key].as_str().unwrap_or_default(),
        );
        let value =
            bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok()).filter(|value| !value.is_empty());
        value
            .map(|value| value.trim().to_owned())
            .ok_or_else(|| unreadable(format!("the Secret {name} has no {key}")))
    };
    let retry = RetryConfig { max_retries: 2, ..RetryConfig::default() };
    // A builder's error may quote the key that it could not read.
    let misconfigured = |_| unreadable("the repository's settings or keys are not valid");
    Ok(match kind {
        "s3" => {
            let region = text("region").unwrap_or("us-east-1");
            let endpoint = match text("endpoint").unwrap_or("s3.amazonaws.com") {
                "s3.amazonaws.com" => format!("https://s3.{region}.amazonaws.com"),
                url if url.contains("://") => url.into(),
                host => format!("{}://{host}", if place["insecure"] == true { "http" } else { "https" }),
            };
            let mut builder = AmazonS3Builder::new()
                .with_access_key_id(secret("accessKeySecret").await?)
                .with_secret_access_key(secret("secretKeySecret").await?);
            if place["sessionTokenSecret"].is_object() {
                builder = builder.with_token(secret("sessionTokenSecret").await?);
            }
            let builder = builder.with_bucket_name(text("bucket").unwrap_or_default()).with_region(region);
            Box::new(
                builder
                    .with_endpoint(endpoint)
                    .with_allow_http(true)
                    .with_retry(retry)
                    .build()
                    .map_err(misconfigured)?,
            )
        }
        "gcs" => {
            let builder = GoogleCloudStorageBuilder::new()
                .with_service_account_key(secret("serviceAccountKeySecret").await?);
            let builder = builder.with_bucket_name(text("bucket").unwrap_or_default());
            Box::new(builder.with_retry(retry).build().map_err(misconfigured)?)
        }
        _ => {
            let (endpoint, key) = (text("endpoint").unwrap_or_default(), secret("accountKeySecret").await?);
            let account =
                endpoint.split("://").last().and_then(|host| host.split('.').next()).unwrap_or_default();
            let field = if key.contains("sig=") { AzureConfigKey::SasKey } else { AzureConfigKey::AccessKey };
            let builder = MicrosoftAzureBuilder::new().with_config(field, key).with_account(account);
            let builder = builder
                .with_container_name(text("container").unwrap_or_default())
                .with_endpoint(endpoint.into());
            Box::new(builder.with_retry(retry).build().map_err(misconfigured)?)
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_key_is_cleaned_and_not_escaped() {
        let path = |key: &str| object_path(key).map(|path| path.to_string());
        assert_eq!(path("/./~zoë//[1]/main.log").as_deref(), Some("~zoë/[1]/main.log"));
        assert_eq!(path("a/../main.log"), None);
    }

    #[test]
    fn a_pod_cannot_send_the_server_elsewhere() {
        let repository = json!({"s3": {"endpoint": "minio:9000", "bucket": "logs"}});
        let found = |place: Value| {
            let artifact: Artifact =
                serde_json::from_value(json!({"name": "main-logs", "s3": place})).unwrap();
            locate(&artifact, &repository).map(|(_, key)| key.to_owned())
        };
        assert_eq!(found(json!({"key": "a/main.log"})).as_deref(), Some("a/main.log"));
        assert_eq!(found(json!({"key": "a/main.log", "bucket": "logs"})).as_deref(), Some("a/main.log"));
        assert_eq!(found(json!({"key": "a/main.log", "endpoint": "other:80"})), None);
    }
}
