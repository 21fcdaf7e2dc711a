//! List, then watch, for ever. It reads only as fast as its consumer does.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::BytesMut;
use futures::StreamExt;
use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::Kubernetes;
use super::classify::{self, Status};
use super::request::{Request, Verb};
use crate::view::nullable;
use crate::{Error, Kind, Paging, Result, Selection, Watch, Watched, metrics};

/// The server ends each watch after this long, with a bookmark. Resuming from it is cheap.
const WATCH_SECONDS: u64 = 25;
/// So a longer silence means that the connection is dead.
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS + 10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Of one page of the list, which stays text until each object's turn. It has room for 500 usual pods.
const PAGE_BYTES: usize = 8 << 20;
/// A page that is too large is asked for again with this many times fewer objects.
const SHRINKAGE: u32 = 8;

/// An object as it is decoded from a list or a watch.
pub trait Member: DeserializeOwned + Send + 'static {
    fn resource_version(&self) -> Option<&str>;
}

#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
pub struct List<T> {
    pub metadata: ListMetadata,
    #[serde(default = "Vec::new", deserialize_with = "nullable")]
    pub items: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: String,
    #[serde(rename = "continue")]
    next: Option<String>,
    pub remaining_item_count: Option<u64>,
}

impl ListMetadata {
    pub fn next(&self) -> Option<String> {
        self.next.clone().filter(|next| !next.is_empty())
    }
}

#[derive(Deserialize)]
struct Event<T> {
    #[serde(rename = "type")]
    kind: EventKind,
    object: T,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum EventKind {
    Added,
    Modified,
    Deleted,
    Bookmark,
}

#[derive(Deserialize)]
struct Failure {
    object: Status,
}

enum Stage {
    Listing(Paging),
    /// `next` is `None` for the last page.
    Unpacking {
        items: std::vec::IntoIter<Box<RawValue>>,
        next: Option<Paging>,
    },
    Connecting,
    Reading {
        body: Body,
        unread: BytesMut,
    },
}

impl Stage {
    fn first_page() -> Self {
        Self::Listing(Paging { limit: Some(Paging::USUAL_LIMIT), after: None })
    }
}

struct Watcher<T> {
    cluster: Kubernetes,
    kind: Kind,
    selection: Selection,
    stage: Stage,
    /// Where to resume.
    version: String,
    ready: VecDeque<Watched<T>>,
    pause: Duration,
}

/// Kubernetes limits a page only by its number of objects, so one of more than `most` bytes is dropped.
pub(super) async fn page<T: DeserializeOwned>(
    cluster: &Kubernetes,
    kind: Kind,
    selection: &Selection,
    paging: &Paging,
    most: usize,
) -> Result<List<T>> {
    let mut limit = paging.limit;
    loop {
        let request = Request::selecting(Verb::List, kind, selection)?;
        let request = request.query_if("limit", limit).query_if("continue", paging.after.as_ref());
        match cluster.bytes_up_to(request, if limit == Some(1) { usize::MAX } else { most }).await? {
            Some(page) => return super::parse(Verb::List, &page),
            None => limit = Some((limit.unwrap_or(Paging::USUAL_LIMIT) / SHRINKAGE).max(1)),
        }
    }
}

pub(super) fn watch<T: Member>(cluster: &Kubernetes, kind: Kind, selection: Selection) -> Watch<T> {
    let watcher = Watcher {
        cluster: cluster.clone(),
        kind,
        selection,
        stage: Stage::first_page(),
        version: String::new(),
        ready: VecDeque::new(),
        pause: FIRST_PAUSE,
    };
    futures::stream::unfold(watcher, |mut watcher| async { Some((watcher.next().await, watcher)) }).boxed()
}

impl<T: Member> Watcher<T> {
    async fn next(&mut self) -> Watched<T> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return event;
            }
            let Err(error) = self.step().await else { continue };
            metrics::watch_failure(self.kind);
            // A `Conflict` is a version that has expired, which is routine.
            let expired = matches!(error, Error::Conflict(_));
            if !expired {
                tracing::warn!(resource = self.kind.plural(), %error, "a watch failed, and will be made again");
            }
            let listing = matches!(self.stage, Stage::Listing(_));
            if expired {
                self.stage = Stage::first_page();
            } else if !listing {
                self.stage = Stage::Connecting;
            }
            tokio::time::sleep(self.pause).await;
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
    }

    async fn step(&mut self) -> Result<()> {
        match &mut self.stage {
            Stage::Listing(paging) => {
                let page: List<Box<RawValue>> =
                    page(&self.cluster, self.kind, &self.selection, paging, PAGE_BYTES).await?;
                if paging.after.is_none() {
                    self.ready.push_back(Watched::ListStarted);
                }
                let bytes: usize = page.items.iter().map(|item| item.get().len()).sum();
                // As many objects like these as fill half a page, so that few pages are asked for twice.
                let fitting = (PAGE_BYTES / 2 * page.items.len()).checked_div(bytes).unwrap_or(usize::MAX);
                let limit = Some(fitting.clamp(1, Paging::USUAL_LIMIT as usize) as u32);
                let next = page.metadata.next().map(|after| Paging { limit, after: Some(after) });
                self.version = page.metadata.resource_version;
                self.stage = Stage::Unpacking { items: page.items.into_iter(), next };
            }
            Stage::Unpacking { items, next } => {
                if let Some(item) = items.next() {
                    let unreadable = |_| Error::Conflict("a listed object is unreadable".into());
                    self.ready
                        .push_back(Watched::Seen(serde_json::from_str(item.get()).map_err(unreadable)?));
                } else if let Some(paging) = next.take() {
                    self.stage = Stage::Listing(paging);
                } else {
                    self.ready.push_back(Watched::ListEnded);
                    self.stage = Stage::Connecting;
                }
            }
            Stage::Connecting => {
                let request = Request::selecting(Verb::Watch, self.kind, &self.selection)?
                    .query("watch", true)
                    .query("allowWatchBookmarks", true)
                    .query("timeoutSeconds", WATCH_SECONDS)
                    .query("resourceVersion", &self.version);
                let body = self.cluster.stream(request).await?;
                self.stage = Stage::Reading { body, unread: BytesMut::new() };
            }
            Stage::Reading { body, unread } => {
                let frame = tokio::time::timeout(SILENCE, body.frame()).await;
                let frame = frame.map_err(|_| Error::Unavailable("the connection fell silent".into()))?;
                let Some(frame) = frame else {
                    self.stage = Stage::Connecting;
                    // A server that ends every watch at once must not make us spin.
                    tokio::time::sleep(FIRST_PAUSE).await;
                    return Ok(());
                };
                let frame = frame.map_err(|error| classify::transport(Verb::Watch, &error))?;
                let chunk = frame.into_data().unwrap_or_default();
                unread.extend_from_slice(&chunk);
                if let Some(partial) = chunk.iter().rev().position(|byte| *byte == b'\n') {
                    let lines = unread.split_to(unread.len() - partial);
                    self.read_events(&lines)?;
                }
            }
        }
        Ok(())
    }

    fn read_events(&mut self, lines: &[u8]) -> Result<()> {
        let mut events = serde_json::Deserializer::from_slice(lines).into_iter::<Event<T>>();
        loop {
            let rest = &lines[events.byte_offset()..];
            let Some(event) = events.next() else { return Ok(()) };
            let Event { kind, object } = event.map_err(|_| failure(rest))?;
            if let Some(version) = object.resource_version() {
                version.clone_into(&mut self.version);
            }
            self.pause = FIRST_PAUSE;
            match kind {
                EventKind::Added | EventKind::Modified => self.ready.push_back(Watched::Seen(object)),
                EventKind::Deleted => self.ready.push_back(Watched::Left(object)),
                EventKind::Bookmark => {}
            }
        }
    }
}

/// Reads what was not an ordinary event. Resuming would meet an unreadable one again, so that lists.
fn failure(event: &[u8]) -> Error {
    match serde_json::Deserializer::from_slice(event).into_iter::<Failure>().next() {
        Some(Ok(Failure { object })) if object.code != 0 => classify::refusal(Verb::Watch, &object, false),
        _ => Error::Conflict("an event is unreadable".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_expired_version_or_an_unreadable_event_asks_for_a_list() {
        let event = |code| format!(r#"{{"type":"ERROR","object":{{"kind":"Status","code":{code}}}}}"#);
        assert!(matches!(failure(event(410).as_bytes()), Error::Conflict(_)));
        assert!(matches!(failure(event(500).as_bytes()), Error::Unavailable(_)));
        assert!(matches!(failure(b"<html>"), Error::Conflict(_)));
    }
}
