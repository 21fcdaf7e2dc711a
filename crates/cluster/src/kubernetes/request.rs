//! Builds requests. Names and selectors are users' text, so they are escaped here and nowhere else.

use std::fmt::{Display, Write};

use http::Method;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, USER_AGENT};
use kube::client::Body;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::{Error, Kind, Result, Selection};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const JSON: &str = "application/json";
/// An error cannot be given in the first form, so it comes as JSON.
const METADATA_ONLY: &str =
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

pub const JSON_PATCH: &str = "application/json-patch+json";
pub const MERGE_PATCH: &str = "application/merge-patch+json";
pub const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    /// A POST that stores nothing: a dry run, or a question about a caller.
    Review,
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::Review => "review",
        }
    }

    /// The error for a request that was sent and whose fate is unknown.
    pub fn lost(self, message: String) -> Error {
        match self {
            Self::Get | Self::List | Self::Watch | Self::Review => Error::Unavailable(message),
            Self::Create | Self::Update | Self::Patch | Self::Delete => Error::InDoubt(message),
        }
    }

    fn method(self) -> Method {
        match self {
            Self::Get | Self::List | Self::Watch => Method::GET,
            Self::Create | Self::Review => Method::POST,
            Self::Update => Method::PUT,
            Self::Patch => Method::PATCH,
            Self::Delete => Method::DELETE,
        }
    }
}

pub struct Request {
    pub verb: Verb,
    pub resource: &'static str,
    uri: String,
    accept: &'static str,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Request {
    pub fn new(verb: Verb, api_version: &str, namespace: Option<&str>, resource: &'static str) -> Self {
        let root = if api_version.contains('/') { "apis" } else { "api" };
        let uri = match namespace {
            Some(namespace) => format!("/{root}/{api_version}/namespaces/{}/{resource}", escape(namespace)),
            None => format!("/{root}/{api_version}/{resource}"),
        };
        Self { verb, resource, uri, accept: JSON, content_type: JSON, body: Vec::new() }
    }

    pub fn collection(verb: Verb, kind: Kind, namespace: &str) -> Result<Self> {
        let namespace = kind.is_namespaced().then(|| segment("namespace", namespace)).transpose()?;
        Ok(Self::new(verb, kind.api_version(), namespace, kind.plural()))
    }

    pub fn object(verb: Verb, kind: Kind, namespace: &str, name: &str) -> Result<Self> {
        Ok(Self::collection(verb, kind, namespace)?.below(segment("name", name)?))
    }

    pub fn selecting(verb: Verb, kind: Kind, selection: &Selection) -> Result<Self> {
        let request = match &selection.namespace {
            Some(namespace) => Self::collection(verb, kind, namespace)?,
            None => Self::new(verb, kind.api_version(), None, kind.plural()),
        };
        Ok(request
            .query_if("labelSelector", Some(&selection.labels).filter(|labels| !labels.is_empty()))
            .query_if("fieldSelector", Some(&selection.fields).filter(|fields| !fields.is_empty())))
    }

    pub fn below(mut self, segment: &str) -> Self {
        let _ = write!(self.uri, "/{}", escape(segment));
        self
    }

    pub fn query(mut self, key: &str, value: impl Display) -> Self {
        let separator = if self.uri.contains('?') { '&' } else { '?' };
        let _ = write!(self.uri, "{separator}{key}={}", escape(&value.to_string()));
        self
    }

    pub fn query_if(self, key: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.query(key, value),
            None => self,
        }
    }

    pub fn body(self, body: &Value) -> Self {
        self.encoded_body(serde_json::to_vec(body).expect("a Value is JSON"))
    }

    pub fn encoded_body(self, json: Vec<u8>) -> Self {
        Self { body: json, ..self }
    }

    pub fn patch(self, content_type: &'static str, patch: &Value) -> Self {
        Self { content_type, ..self.body(patch) }
    }

    /// For a write whose answer is not read, or only by [`protobuf`](super::protobuf).
    pub fn metadata_only(self) -> Self {
        Self { accept: METADATA_ONLY, ..self }
    }

    /// For a list whose items are not read.
    pub fn metadata_list(self) -> Self {
        Self { accept: METADATA_LIST, ..self }
    }

    pub fn accept_anything(self) -> Self {
        Self { accept: "*/*", ..self }
    }

    pub fn into_http(self) -> Result<http::Request<Body>, http::Error> {
        let mut request = http::Request::builder()
            .method(self.verb.method())
            .uri(self.uri)
            .header(USER_AGENT, concat!("tiphys/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, self.accept);
        if self.verb == Verb::Watch {
            // A compressor may hold events back.
            request = request.header(ACCEPT_ENCODING, "identity");
        }
        if !self.body.is_empty() {
            request = request.header(CONTENT_TYPE, self.content_type);
        }
        request.body(self.body.into())
    }
}

fn escape(text: &str) -> impl Display {
    utf8_percent_encode(text, ESCAPED)
}

/// Refuses what would address something else. A delete with an empty name would delete them all.
fn segment<'a>(what: &str, text: &'a str) -> Result<&'a str> {
    if matches!(text, "" | "." | "..") || text.contains(['/', '%']) {
        return Err(Error::Rejected(format!("{text:?} is not a valid {what}")));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_address_anything_else() {
        for name in ["", "..", "a/b", "a%2Fb"] {
            assert!(Request::object(Verb::Delete, Kind::Workflow, "ns", name).is_err(), "{name}");
            assert!(Request::object(Verb::Delete, Kind::Workflow, name, "x").is_err(), "{name}");
        }
        let request = Request::object(Verb::Get, Kind::Pod, "ns", "a?watch=1").unwrap().query("k", "a&b");
        assert_eq!(request.uri, "/api/v1/namespaces/ns/pods/a%3Fwatch%3D1?k=a%26b");
    }
}
