//! Follows the journal. Changes to one object that come close together are seen as one.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::Value;
use tiphys_cluster::{Kind, Result, Selection, Watch, Watched};

use super::selector::Selector;
use super::{Entry, Files, Key, trouble};
use crate::text;

/// Polling a file's length works on every file system, and costs one `stat`.
const BUSY_PAUSE: Duration = Duration::from_millis(2);
const IDLE_PAUSE: Duration = Duration::from_millis(20);
const TROUBLE_PAUSE: Duration = Duration::from_secs(1);

struct Watcher {
    files: Files,
    kind: Kind,
    selection: Selection,
    /// How far the journal has been read. `None` until a list has succeeded.
    offset: Option<u64>,
    /// The version at which each member was last reported.
    members: HashMap<Key, String>,
}

pub fn watch(files: &Files, kind: Kind, selection: Selection) -> Watch<Value> {
    let watcher = Watcher { files: files.clone(), kind, selection, offset: None, members: HashMap::new() };
    let batches = stream::unfold(watcher, |mut watcher| async {
        watcher.wait().await;
        let step = tokio::task::spawn_blocking(|| (watcher.step(), watcher));
        let (events, mut watcher) = step.await.ok()?;
        if let Err(error) = &events {
            tracing::warn!(%error, "a watch failed, and will be made again");
            watcher.offset = None;
            tokio::time::sleep(TROUBLE_PAUSE).await;
        }
        Some((stream::iter(events.unwrap_or_default()), watcher))
    });
    batches.flatten().chain(stream::pending()).boxed()
}

impl Watcher {
    async fn wait(&self) {
        let (Some(offset), journal) = (self.offset, self.files.journal()) else { return };
        let mut pause = BUSY_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            if fs::metadata(&journal).is_ok_and(|journal| journal.len() != offset) {
                return;
            }
            pause = IDLE_PAUSE.min(pause + BUSY_PAUSE / 2);
        }
    }

    fn step(&mut self) -> Result<Vec<Watched<Value>>> {
        let selector = Selector::parse(&self.selection)?;
        let end = self.files.version()?;
        let mut events = Vec::new();
        match self.offset.replace(end) {
            None => {
                self.members.clear();
                events.push(Watched::ListStarted);
                for key in self.files.keys(self.kind, self.selection.namespace.as_deref())? {
                    events.extend(self.look(&selector, key)?);
                }
                events.push(Watched::ListEnded);
            }
            Some(start) => {
                let mut looked = HashSet::new();
                for (key, removed) in self.entries(start, end)? {
                    if let Some(last) = removed {
                        looked.remove(&key);
                        if self.members.remove(&key).is_some() {
                            events.push(Watched::Left(last));
                        }
                    } else if looked.insert(key.clone()) {
                        events.extend(self.look(&selector, key)?);
                    }
                }
            }
        }
        Ok(events)
    }

    /// An object that has vanished is left to its own entry, which is still to come.
    fn look(&mut self, selector: &Selector, key: Key) -> Result<Option<Watched<Value>>> {
        let Some(object) = self.files.find(&key)? else { return Ok(None) };
        if !selector.matches(&object) {
            return Ok(self.members.remove(&key).map(|_| Watched::Left(object)));
        }
        let version = text(&object["metadata"]["resourceVersion"]);
        let is_news = self.members.insert(key, version.into()).is_none_or(|reported| reported != version);
        Ok(is_news.then_some(Watched::Seen(object)))
    }

    fn entries(&self, start: u64, end: u64) -> Result<Vec<(Key, Option<Value>)>> {
        let path = self.files.journal();
        let mut bytes = vec![0; end.saturating_sub(start) as usize];
        let read = File::open(&path).and_then(|journal| journal.read_exact_at(&mut bytes, start));
        read.map_err(|cause| trouble(&path, cause))?;
        let namespace = if self.kind.is_namespaced() { self.selection.namespace.as_ref() } else { None };
        Ok(bytes
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<Entry>(line).ok())
            .filter(|entry| entry.kind == self.kind.as_str())
            .filter(|entry| namespace.is_none_or(|namespace| *namespace == entry.namespace))
            .filter_map(|entry| {
                Some((Key::new(self.kind, &entry.namespace, &entry.name).ok()?, entry.removed))
            })
            .collect())
    }
}
