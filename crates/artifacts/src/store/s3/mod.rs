//! Amazon's S3, and the servers that speak its protocol.

mod credentials;
mod encryption;

use std::sync::{Mutex, PoisonError};

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, ETAG, IF_MATCH};
use http::request::Builder;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpResponse;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;
use tiphys_model::Time;

use self::encryption::{Encryption, with_key};
use super::http::{self as web, Complaint, Http};
use super::{Body, Info, Listed, MARK, Page, Part, Result, Setup, Store, Target};
use crate::error::Cause;
use crate::net::escape;
use crate::text;

const AMAZON: &str = "s3.amazonaws.com";
const DEFAULT_REGION: &str = "us-east-1";

pub struct S3 {
    http: Http,
    credentials: AwsCredentialProvider,
    encryption: Encryption,
    scheme: String,
    host: String,
    bucket: String,
    is_virtual: bool,
    region: Mutex<String>,
    /// The location states no region, so the server may correct ours.
    learns_region: bool,
    /// `createBucketIfNotPresent`.
    creation: Value,
}

/// Regions and buckets become parts of a host's name.
fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

impl S3 {
    pub(super) fn open(setup: &mut Setup) -> Result<Self> {
        let (place, environment) = (&setup.location.bucket, &setup.access.environment);
        let bucket = setup.location.field("bucket")?;
        let endpoint = text(&place["endpoint"]).unwrap_or(AMAZON).trim_end_matches('/');
        let default_scheme = if place["insecure"] == true && endpoint != AMAZON { "http" } else { "https" };
        let (scheme, host) = endpoint.split_once("://").unwrap_or((default_scheme, endpoint));
        let is_virtual = match text(&place["addressingStyle"]) {
            Some("virtual-hosted") => true,
            Some("path") => false,
            _ => is_plain(bucket) && [".amazonaws.com", ".aliyuncs.com"].iter().any(|it| host.ends_with(it)),
        };
        if is_virtual && !bucket.split('.').all(is_plain) {
            return Err(Cause::invalid("s3.bucket cannot be a part of a host's name"));
        }
        let stated = text(&place["region"]);
        let own = if host.ends_with(".amazonaws.com") { environment.get("AWS_REGION") } else { None };
        let region = stated.or(own).unwrap_or(DEFAULT_REGION);
        if !is_plain(region) {
            return Err(Cause::invalid(format!("s3.region: {region:?} is not a region")));
        }
        let http = Http::new(setup)?;
        Ok(Self {
            credentials: credentials::provider(
                setup,
                &http,
                environment.get("AWS_REGION").unwrap_or(region),
            )?,
            encryption: Encryption::of(setup, scheme == "https")?,
            http,
            scheme: scheme.into(),
            host: host.into(),
            bucket: bucket.into(),
            is_virtual,
            region: Mutex::new(region.into()),
            learns_region: stated.is_none(),
            creation: place["createBucketIfNotPresent"].clone(),
        })
    }

    fn region(&self) -> String {
        self.region.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn url(&self, region: &str, key: &str, query: &str) -> Result<String> {
        let Self { scheme, bucket, .. } = self;
        let host = if self.host == AMAZON { format!("s3.{region}.amazonaws.com") } else { self.host.clone() };
        let key = web::key_path(key)?;
        Ok(match (self.is_virtual, key.is_empty()) {
            (true, _) => format!("{scheme}://{bucket}.{host}/{key}{query}"),
            (false, true) => format!("{scheme}://{host}/{}{query}", escape(bucket)),
            (false, false) => format!("{scheme}://{host}/{}/{key}{query}", escape(bucket)),
        })
    }

    /// `request` has a method and headers, and is given its URL here. An empty key is the bucket.
    async fn send(&self, request: Builder, key: &str, query: &str, body: Bytes) -> Result<HttpResponse> {
        let mut may_learn = self.learns_region;
        let unsigned = web::build(request.uri(self.url(DEFAULT_REGION, key, query)?), body)?;
        loop {
            let (region, mut request) = (self.region(), unsigned.clone());
            *request.uri_mut() = self.url(&region, key, query)?.parse().map_err(web::unreadable)?;
            let credential = self.credentials.get_credential().await.map_err(web::identity_trouble)?;
            let signed = AwsAuthorizer::new(&credential, "s3", &region).try_authorize(&mut request, None);
            signed.map_err(|_| Cause::invalid("the request cannot be signed"))?;
            let response = self.http.send(request).await?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let mut complaint = Complaint::read(response).await;
            match complaint.region.take().filter(|right| may_learn && *right != region && is_plain(right)) {
                Some(right) => *self.region.lock().unwrap_or_else(PoisonError::into_inner) = right,
                None => return Err(complaint.into_cause(status.as_u16())),
            }
            may_learn = false;
        }
    }

    async fn read(&self, method: &str, key: &str, offset: u64) -> Result<Option<HttpResponse>> {
        let ask =
            |with| self.send(with_key(web::from_offset(verb(method), offset), with), key, "", Bytes::new());
        let answer = ask(self.encryption.key(key).await?).await;
        if let (Err(refusal), Some(old)) = (&answer, self.encryption.underived_key())
            && matches!(refusal.status(), Some(400 | 403))
            && let Ok(response) = ask(Some(old)).await
        {
            return Ok(Some(response));
        }
        web::found(answer)
    }

    async fn new_object(&self, method: &str, target: &Target<'_>) -> Result<Builder> {
        let mut request = verb(method).header(CONTENT_TYPE, target.content_type);
        if let Some(mark) = target.mark {
            request = request.header(format!("x-amz-meta-{MARK}"), mark);
        }
        self.encryption.for_new(request, target.key).await
    }
}

fn verb(method: &str) -> Builder {
    http::Request::builder().method(method)
}

fn of_upload(cause: Cause) -> Cause {
    if cause.has_code("NoSuchUpload") || cause.has_code("InvalidPart") { Cause::UploadLost } else { cause }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listing {
    #[serde(default)]
    contents: Vec<Entry>,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    key: String,
    #[serde(default)]
    size: u64,
    last_modified: jiff::Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Begun {
    upload_id: String,
}

#[async_trait]
impl Store for S3 {
    async fn get(&self, key: &str, offset: u64) -> Result<Option<Body>> {
        Ok(self.read("GET", key, offset).await?.map(|response| web::body(response, offset)))
    }

    async fn info(&self, key: &str) -> Result<Option<Info>> {
        let response = self.read("HEAD", key, 0).await?;
        response.map(|response| web::info(&response, &format!("x-amz-meta-{MARK}"))).transpose()
    }

    async fn list(&self, prefix: &str, next: Option<&str>) -> Result<Page> {
        let from = next.map(|token| format!("&continuation-token={}", escape(token))).unwrap_or_default();
        // A key may hold characters that XML cannot.
        let query = format!("?list-type=2&encoding-type=url&prefix={}{from}", escape(prefix));
        let listing: Listing = web::xml(self.send(verb("GET"), "", &query, Bytes::new()).await?).await?;
        let is_encoded = listing.encoding_type.as_deref() == Some("url");
        let objects = listing.contents.into_iter().map(|Entry { mut key, size, last_modified }| {
            if is_encoded {
                key = percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned();
            }
            Listed { key, size, modified: Time(last_modified.as_millisecond()) }
        });
        Ok(Page { objects: objects.collect(), next: listing.next_continuation_token })
    }

    async fn delete(&self, key: &str, version: &str) -> Result<()> {
        let mut answer = self.send(verb("DELETE").header(IF_MATCH, version), key, "", Bytes::new()).await;
        // Not every server takes a condition on a delete.
        if answer.as_ref().is_err_and(|cause| matches!(cause.status(), Some(400 | 501))) {
            answer = self.send(verb("DELETE"), key, "", Bytes::new()).await;
        }
        web::deleted(answer)
    }

    async fn prepare(&self) -> Result<()> {
        if !self.creation.is_object() {
            return Ok(());
        }
        match self.send(verb("HEAD"), "", "", Bytes::new()).await {
            Err(cause) if cause.status() == Some(404) => {}
            // The right to write does not bring the right to look.
            Ok(_) | Err(Cause::Refused { .. }) => return Ok(()),
            Err(cause) => return Err(cause),
        }
        let body = match self.region().as_str() {
            DEFAULT_REGION => String::new(),
            region => format!(
                "<CreateBucketConfiguration><LocationConstraint>{region}</LocationConstraint></CreateBucketConfiguration>"
            ),
        };
        let mut request = verb("PUT");
        if self.creation["objectLocking"] == true {
            request = request.header("x-amz-bucket-object-lock-enabled", "true");
        }
        match self.send(request, "", "", body.into()).await {
            // 409 is another pod that was quicker.
            Err(cause) if cause.status() != Some(409) => Err(cause),
            _ => Ok(()),
        }
    }

    async fn put(&self, target: &Target<'_>, part: &Part) -> Result<()> {
        let request = self.new_object("PUT", target).await?.header("content-md5", &part.md5);
        self.send(request, target.key, "", part.bytes.clone()).await.map(drop)
    }

    async fn begin(&self, target: &Target<'_>) -> Result<String> {
        let response =
            self.send(self.new_object("POST", target).await?, target.key, "?uploads=", Bytes::new());
        Ok(web::xml::<Begun>(response.await?).await?.upload_id)
    }

    async fn put_part(&self, target: &Target<'_>, upload: &str, part: &Part) -> Result<String> {
        let request =
            with_key(verb("PUT").header("content-md5", &part.md5), self.encryption.key(target.key).await?);
        let query = format!("?partNumber={}&uploadId={}", part.number, escape(upload));
        let response = self.send(request, target.key, &query, part.bytes.clone()).await.map_err(of_upload)?;
        Ok(web::header(&response, ETAG).ok_or_else(|| web::unreadable("it has no ETag"))?.into())
    }

    async fn finish(&self, target: &Target<'_>, upload: &str, tags: &[String]) -> Result<()> {
        let parts = tags.iter().zip(1..).map(|(tag, number)| {
            let tag = quick_xml::escape::escape(tag);
            format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>")
        });
        let body =
            format!("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", parts.collect::<String>());
        let request = with_key(verb("POST"), self.encryption.key(target.key).await?);
        let query = format!("?uploadId={}", escape(upload));
        let response = self.send(request, target.key, &query, body.into()).await.map_err(of_upload)?;
        // The status is sent before the work is done, so a failure shows only in the body.
        let complaint: Complaint = web::xml(response).await?;
        if complaint.code.is_empty() { Ok(()) } else { Err(of_upload(complaint.into_cause(200))) }
    }

    async fn abort(&self, target: &Target<'_>, upload: &str) -> Result<()> {
        let query = format!("?uploadId={}", escape(upload));
        self.send(verb("DELETE"), target.key, &query, Bytes::new()).await.map(drop)
    }
}
