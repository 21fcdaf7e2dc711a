//! S3, GCS, Azure and the local folder. A key names an object, or the objects under it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AwsAuthorizer, AwsCredentialProvider};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::buffered::BufWriter;
use object_store::client::{HttpClient, HttpConnector, HttpRequestBody};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt};
use serde_json::Value;
use tiphys_model::exec;
use tokio::io::AsyncWriteExt;
use walkdir::WalkDir;

use crate::net;
use crate::pod::{secret, text};

/// Parts are held in the container's memory, so they are as small as S3's 10,000 parts allow.
const MIN_PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 9000;
const PARTS_IN_FLIGHT: usize = 2;

/// Gives the value of the key of a Secret that a selector names, or `None` for no selector.
pub type Secrets<'a> = &'a (dyn Fn(&Value) -> Result<Option<String>> + Sync);

pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    key: Key,
    creation: Option<Creation>,
}

/// What it takes to honour `createBucketIfNotPresent`.
struct Creation {
    client: HttpClient,
    credentials: AwsCredentialProvider,
    region: String,
    url: String,
    locking: bool,
}

/// Hands every store our own client, which needs no certificates from the image.
#[derive(Clone, Debug)]
struct Connector(HttpClient);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

impl Bucket {
    pub fn open(kind: &str, place: &Value) -> Result<Self> {
        Self::open_with(kind, place, &secret, env::var_os(exec::ARTIFACT_DIR_VAR).map(PathBuf::from))
    }

    /// For use outside a pod. `folder` is the repository of a local run.
    pub fn open_with(
        kind: &str,
        place: &Value,
        secret: Secrets<'_>,
        folder: Option<PathBuf>,
    ) -> Result<Self> {
        let key_field =
            exec::key_field(kind).with_context(|| format!("{kind} locations are not supported here"))?;
        let key = key(place[key_field].as_str().unwrap_or_default())?;
        let field = |name: &str| text(&place[name]).with_context(|| format!("{kind}.{name} is missing"));
        let connector = || -> Result<Connector> {
            let client =
                net::client(secret(&place["caSecret"])?.as_deref())?.read_timeout(Duration::from_secs(300));
            Ok(Connector(HttpClient::new(client.http1_only().build()?)))
        };
        let mut creation = None;
        let store: Arc<dyn ObjectStore> = match kind {
            "s3" if place["endpoint"] == exec::LOCAL_ENDPOINT => {
                let folder = folder.context("only a local run has an artifact folder")?;
                fs::create_dir_all(&folder).context("making the artifact folder")?;
                Arc::new(LocalFileSystem::new_with_prefix(folder)?)
            }
            "s3" => s3(place, field("bucket")?, connector()?, secret, &mut creation)?,
            "gcs" => {
                let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(field("bucket")?);
                if let Some(key) = secret(&place["serviceAccountKeySecret"])? {
                    builder = builder.with_service_account_key(key);
                }
                Arc::new(builder.with_http_connector(connector()?).build()?)
            }
            _ => azure(place, field("endpoint")?, field("container")?, connector()?, secret)?,
        };
        Ok(Self { store, key, creation })
    }

    /// Fetches the key, or a part of it. False if there is nothing there.
    pub async fn download(&self, part: Option<&str>, target: &Path) -> Result<bool> {
        let root = key(&format!("{}/{}", self.key, part.unwrap_or_default()))?;
        let keys = if !root.as_ref().is_empty() && self.get(&root, target).await? {
            // Some servers answer for a folder with an empty object. The right to list may be missing.
            let is_empty = target.metadata()?.len() == 0;
            let keys = if is_empty { self.under(&root).await.unwrap_or_default() } else { Vec::new() };
            if keys.is_empty() {
                return Ok(true);
            }
            fs::remove_file(target)?;
            keys
        } else {
            self.under(&root).await?
        };
        for key in &keys {
            // A key's parts hold no slash and are never `..`, so this stays under the target.
            let parts = key.prefix_match(&root).into_iter().flatten();
            let file = parts.fold(target.to_owned(), |path, part| path.join(part.as_ref()));
            fs::create_dir_all(file.parent().unwrap_or(target))?;
            ensure!(self.get(key, &file).await?, "{key} was deleted while it was being fetched");
        }
        Ok(!keys.is_empty())
    }

    async fn get(&self, key: &Key, target: &Path) -> Result<bool> {
        let mut chunks = match self.store.get(key).await {
            Ok(object) => object.into_stream(),
            Err(error) if is_absence(&error) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        let mut file = fs::File::create(target)?;
        while let Some(chunk) = chunks.try_next().await? {
            std::io::Write::write_all(&mut file, &chunk)?;
        }
        Ok(true)
    }

    /// The objects under a key, in order, less the empty ones that consoles make to stand for folders.
    async fn under(&self, root: &Key) -> Result<Vec<Key>> {
        let objects: Vec<_> = match self.store.list(Some(root)).try_collect().await {
            Err(error) if is_absence(&error) => Vec::new(),
            objects => objects?,
        };
        let mut keys: Vec<Key> =
            objects.into_iter().map(|object| object.location).filter(|key| key != root).collect();
        keys.sort_by(|a, b| a.parts().cmp(b.parts()));
        keys.dedup_by(|next, folder| {
            let is_folder = next.prefix_matches(folder);
            if is_folder {
                std::mem::swap(next, folder);
            }
            is_folder
        });
        Ok(keys)
    }

    pub async fn keys(&self) -> Result<Vec<String>> {
        let mut keys: Vec<String> = self.under(&self.key).await?.iter().map(Key::to_string).collect();
        keys.sort();
        Ok(keys)
    }

    /// Deletes the object at another key, and with `is_folder` those under it. One that is gone is no error.
    pub async fn delete(&self, other: &str, is_folder: bool) -> Result<()> {
        let root = key(other)?;
        ensure!(!root.as_ref().is_empty(), "an empty key stands for the whole bucket");
        let inner = if is_folder { self.under(&root).await? } else { Vec::new() };
        for key in if inner.is_empty() { vec![root] } else { inner } {
            match self.store.delete(&key).await {
                Err(error) if is_absence(&error) => {}
                deleted => deleted?,
            }
        }
        Ok(())
    }

    pub async fn upload(&self, source: &Path) -> Result<()> {
        if let Some(creation) = &self.creation {
            creation.create().await.context("creating the bucket")?;
        }
        for entry in WalkDir::new(source) {
            let entry = entry?;
            if entry.path().is_file() {
                let inner = entry.path().strip_prefix(source)?;
                let inner =
                    inner.to_str().with_context(|| format!("{} is not a UTF-8 name", inner.display()))?;
                self.put(key(&format!("{}/{inner}", self.key))?, entry.path()).await?;
            }
        }
        Ok(())
    }

    async fn put(&self, key: Key, source: &Path) -> Result<()> {
        let mut file = tokio::fs::File::open(source).await.with_context(|| source.display().to_string())?;
        let part = usize::try_from((file.metadata().await?.len() / MAX_PARTS).max(MIN_PART_BYTES))?;
        let mut object =
            BufWriter::with_capacity(self.store.clone(), key, part).with_max_concurrency(PARTS_IN_FLIGHT);
        if let Err(error) = tokio::io::copy(&mut file, &mut object).await {
            // Parts that are left behind are paid for.
            _ = object.abort().await;
            return Err(error.into());
        }
        Ok(object.shutdown().await?)
    }
}

/// Cleans a key as Argo's `path.Join` would, and refuses one that climbs.
fn key(text: &str) -> Result<Key> {
    let parts: Vec<&str> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    Key::parse(parts.join("/")).with_context(|| format!("the key {text:?}"))
}

/// In the local folder, a key that passes through an object is an error of another kind.
fn is_absence(error: &object_store::Error) -> bool {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    matches!(error, object_store::Error::NotFound { .. })
        || causes.any(|cause| {
            cause
                .downcast_ref::<std::io::Error>()
                .is_some_and(|io| io.kind() == std::io::ErrorKind::NotADirectory)
        })
}

fn s3(
    place: &Value,
    bucket: &str,
    connector: Connector,
    secret: Secrets<'_>,
    creation: &mut Option<Creation>,
) -> Result<Arc<dyn ObjectStore>> {
    let credential =
        |field: &str| Ok::<_, anyhow::Error>(secret(&place[field])?.map(|value| value.trim().to_owned()));
    let mut builder = match (credential("accessKeySecret")?, credential("secretKeySecret")?) {
        (Some(id), Some(key)) => AmazonS3Builder::new().with_access_key_id(id).with_secret_access_key(key),
        (None, None) => AmazonS3Builder::from_env(),
        _ => bail!("s3 needs both accessKeySecret and secretKeySecret, or neither"),
    };
    if let Some(token) = credential("sessionTokenSecret")? {
        builder = builder.with_token(token);
    }

    let stated = text(&place["region"]).map(str::to_owned).or_else(|| env::var("AWS_REGION").ok());
    let region = stated.unwrap_or_else(|| "us-east-1".into());
    let endpoint = match text(&place["endpoint"]).unwrap_or("s3.amazonaws.com") {
        "s3.amazonaws.com" => format!("https://s3.{region}.amazonaws.com"),
        url if url.contains("://") => url.trim_end_matches('/').to_owned(),
        host if place["insecure"] == true => format!("http://{host}"),
        host => format!("https://{host}"),
    };

    let encryption = &place["encryptionOptions"];
    if encryption["enableEncryption"] == true {
        builder = match (secret(&encryption["serverSideCustomerKeySecret"])?, text(&encryption["kmsKeyId"])) {
            (Some(key), _) => builder.with_ssec_encryption(STANDARD.encode(key)),
            (None, Some(id)) => builder.with_sse_kms_encryption(id),
            (None, None) => builder.with_config("aws_server_side_encryption".parse()?, "AES256"),
        };
    }
    let is_virtual = place["addressingStyle"] == "virtual-hosted";
    let url = if is_virtual {
        endpoint.replacen("://", &format!("://{bucket}."), 1)
    } else {
        format!("{endpoint}/{bucket}")
    };
    let client = connector.0.clone();
    let builder =
        builder.with_bucket_name(bucket).with_region(&region).with_virtual_hosted_style_request(is_virtual);
    let builder = builder.with_endpoint(if is_virtual { &url } else { &endpoint }).with_allow_http(true);
    let store = builder.with_http_connector(connector).build()?;
    if place["createBucketIfNotPresent"].is_object() {
        let locking = place["createBucketIfNotPresent"]["objectLocking"] == true;
        *creation = Some(Creation { client, credentials: store.credentials().clone(), region, url, locking });
    }
    Ok(Arc::new(store))
}

impl Creation {
    async fn create(&self) -> Result<()> {
        if self.send("HEAD", String::new()).await? != 404 {
            return Ok(());
        }
        let body = match self.region.as_str() {
            "us-east-1" => String::new(),
            region => format!(
                "<CreateBucketConfiguration><LocationConstraint>{region}</LocationConstraint></CreateBucketConfiguration>"
            ),
        };
        // 409 is another pod that was quicker.
        let status = self.send("PUT", body).await?;
        ensure!(matches!(status, 200..300 | 409), "the server answered {status}");
        Ok(())
    }

    async fn send(&self, method: &str, body: String) -> Result<u16> {
        let mut request =
            http::Request::builder().method(method).uri(&self.url).body(HttpRequestBody::from(body))?;
        if self.locking {
            request.headers_mut().insert("x-amz-bucket-object-lock-enabled", "true".parse()?);
        }
        let credential = self.credentials.get_credential().await?;
        AwsAuthorizer::new(&credential, "s3", &self.region).try_authorize(&mut request, None)?;
        Ok(self.client.execute(request).await?.status().as_u16())
    }
}

fn azure(
    place: &Value,
    endpoint: &str,
    container: &str,
    connector: Connector,
    secret: Secrets<'_>,
) -> Result<Arc<dyn ObjectStore>> {
    let url = reqwest::Url::parse(endpoint).context("azure.endpoint")?;
    // The account begins the host's name, except in an emulator, where it is the path.
    let in_path = url.path_segments().and_then(|mut parts| parts.next()).filter(|part| !part.is_empty());
    let account =
        in_path.or_else(|| url.host_str()?.split('.').next()).context("azure.endpoint names no account")?;
    let builder = match secret(&place["accountKeySecret"])? {
        Some(key) if key.contains("sig=") => {
            MicrosoftAzureBuilder::new().with_config(AzureConfigKey::SasKey, key.trim())
        }
        Some(key) => MicrosoftAzureBuilder::new().with_access_key(key.trim()),
        None => MicrosoftAzureBuilder::from_env(),
    };
    let builder =
        builder.with_account(account).with_container_name(container).with_endpoint(endpoint.to_owned());
    Ok(Arc::new(builder.with_allow_http(true).with_http_connector(connector).build()?))
}
