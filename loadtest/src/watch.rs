//! Follows a collection for ever: lists it, watches it, and lists it again when the watch expires.
//!
//! kube's watcher would hide what the checker needs: each object's size, and where history is missing.

use futures::AsyncBufReadExt;
use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::api::{Api, RETRY_PAUSE};
use crate::objects::{Object, Revision};

/// Few pages, so that a list of 150,000 pods ends before etcd compacts the revision it reads.
const PAGE: usize = 5000;

#[derive(Debug)]
pub(crate) enum Event<T> {
    /// Events may have been missed. All that exists follows as `Applied`, up to `Listed`.
    Listing,
    Listed,
    Applied {
        object: T,
        bytes: usize,
    },
    /// Deleted, or no longer selected.
    Removed(T),
    /// Everything up to this revision has been delivered.
    Reached(Revision),
    Unreadable(String),
}

/// Paths with a query, which may be a bare `?`.
pub(crate) struct Source {
    pub list: String,
    pub watch: String,
}

impl Source {
    pub fn new(path: String) -> Self {
        Self { list: path.clone(), watch: path }
    }
}

pub(crate) async fn follow<T: DeserializeOwned + Versioned>(
    api: Api,
    source: Source,
    mut deliver: impl FnMut(Event<T>),
) {
    let mut position = None;
    loop {
        match position {
            None => position = list(&api, &source.list, &mut deliver).await,
            Some(from) => position = watch(&api, &source.watch, from, &mut deliver).await,
        }
        tokio::time::sleep(RETRY_PAUSE / 5).await;
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMetadata {
    resource_version: Revision,
    #[serde(default, rename = "continue")]
    next: String,
}

async fn list<T: DeserializeOwned>(
    api: &Api,
    path: &str,
    deliver: &mut impl FnMut(Event<T>),
) -> Option<Revision> {
    deliver(Event::Listing);
    let mut next = String::new();
    loop {
        let text =
            api.insist(&Method::GET, &format!("{path}&limit={PAGE}&continue={next}"), None).await.ok()?;
        let page: Page = serde_json::from_str(&text).ok()?;
        for item in page.items {
            deliver(match serde_json::from_str(item.get()) {
                Ok(object) => Event::Applied { object, bytes: item.get().len() },
                Err(error) => Event::Unreadable(error.to_string()),
            });
        }
        if page.metadata.next.is_empty() {
            deliver(Event::Listed);
            deliver(Event::Reached(page.metadata.resource_version));
            return Some(page.metadata.resource_version);
        }
        next = page.metadata.next;
    }
}

#[derive(Deserialize)]
struct Line<T> {
    #[serde(rename = "type")]
    kind: String,
    object: T,
}

/// What [`follow`] needs to know of an object.
pub(crate) trait Versioned {
    fn revision(&self) -> Revision;
}

impl Versioned for crate::objects::Pod {
    fn revision(&self) -> Revision {
        self.metadata.resource_version
    }
}

impl Versioned for crate::objects::Workflow {
    fn revision(&self) -> Revision {
        self.metadata.resource_version
    }
}

/// Returns where to resume, or `None` if the server no longer has that part of history.
async fn watch<T: DeserializeOwned + Versioned>(
    api: &Api,
    path: &str,
    mut position: Revision,
    deliver: &mut impl FnMut(Event<T>),
) -> Option<Revision> {
    let query = format!("watch=true&allowWatchBookmarks=true&timeoutSeconds=280&resourceVersion={position}");
    let mut stream = match api.stream(&format!("{path}&{query}")).await {
        Ok(stream) => Box::pin(stream),
        Err(failure) => return (failure.code != Some(410)).then_some(position),
    };
    let mut line = Vec::new();
    loop {
        line.clear();
        if stream.read_until(b'\n', &mut line).await.is_err() || !line.ends_with(b"\n") {
            return Some(position);
        }
        match serde_json::from_slice::<Line<T>>(&line) {
            Ok(Line { kind, object }) if kind != "ERROR" => {
                position = object.revision();
                let bytes = line.len().saturating_sub(r#"{"type":"","object":}"#.len() + kind.len() + 1);
                match kind.as_str() {
                    "BOOKMARK" => {}
                    "DELETED" => deliver(Event::Removed(object)),
                    _ => deliver(Event::Applied { object, bytes }),
                }
            }
            other => {
                let Line { kind, object } = serde_json::from_slice::<Line<serde_json::Value>>(&line).ok()?;
                if kind == "ERROR" {
                    return (object["code"] != 410).then_some(position);
                }
                let metadata = Object::deserialize(object).ok()?.metadata;
                position = metadata.resource_version;
                if let (Err(error), false) = (other, kind == "BOOKMARK") {
                    deliver(Event::Unreadable(format!("{}/{}: {error}", metadata.namespace, metadata.name)));
                }
            }
        }
        deliver(Event::Reached(position));
        // A full buffer never yields by itself, and the kubelet's writes share these threads.
        tokio::task::coop::consume_budget().await;
    }
}
