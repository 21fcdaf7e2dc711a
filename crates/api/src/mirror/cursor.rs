//! One client's place in the [`Index`]. It holds no object, so a client that stops reading costs nothing here.

use std::sync::Arc;

use tiphys_store::ArchiveFilter;

use super::filter::admits;
use super::index::{Change, Entry, Index, Key, LeftBehind};

pub struct Cursor {
    filter: ArchiveFilter,
    /// The client knows of everything up to this version.
    since: u64,
    /// The UID of the one object that the client has been given already.
    given: Option<String>,
    /// While the client is told of the objects that existed at first: the last of those so far.
    listing: Option<Option<Key>>,
    position: u64,
}

#[derive(Debug)]
pub struct Event {
    /// `ADDED`, `MODIFIED` or `DELETED`.
    pub kind: &'static str,
    pub entry: Arc<Entry>,
    pub is_gone: bool,
}

impl Cursor {
    /// Tells of the objects that are newer than `since`, and then of changes.
    pub fn new(index: &Index, filter: ArchiveFilter, since: u64) -> Self {
        Self { filter, since, given: None, listing: Some(None), position: index.position() }
    }

    /// Narrows it to the changes that follow this version of one object, which was read after [`Self::new`].
    pub fn follow(&mut self, given: Entry) {
        (self.filter.name, self.given) = (Some(given.brief.name), Some(given.brief.uid));
        (self.since, self.listing) = (given.version, None);
    }

    /// `None` until the index has changed again.
    pub fn next(&mut self, index: &Index) -> Result<Option<Event>, LeftBehind> {
        if let Some(after) = &self.listing {
            let is_news = |entry: &&Arc<Entry>| {
                entry.born <= self.position && entry.version > self.since && admits(&self.filter, entry)
            };
            let entry =
                index.named_after(self.filter.namespace.as_deref(), after.as_ref()).find(is_news).cloned();
            self.listing = entry.as_ref().map(|entry| Some(entry.key()));
            if let Some(entry) = entry {
                return Ok(Some(Event { kind: "ADDED", entry, is_gone: false }));
            }
        }
        for change in index.changes(self.position)? {
            self.position += 1;
            if let Some(kind) = self.kind_of(change, index) {
                return Ok(Some(Event { kind, entry: change.now.clone(), is_gone: change.is_gone }));
            }
        }
        Ok(None)
    }

    fn kind_of(&self, Change { before, now, is_gone }: &Change, index: &Index) -> Option<&'static str> {
        // An object that a list finds missing has its old version.
        let is_ours_gone = *is_gone && self.given.as_ref().is_none_or(|uid| *uid == now.brief.uid);
        if now.version <= self.since && !is_ours_gone {
            return None;
        }
        let was = before.as_ref().is_some_and(|before| admits(&self.filter, before));
        match (was, !is_gone && admits(&self.filter, now)) {
            (false, true) => Some("ADDED"),
            // Only the latest state is kept, and the change that made it is still to come.
            (true, true) => {
                index.get(&now.key()).is_some_and(|latest| Arc::ptr_eq(latest, now)).then_some("MODIFIED")
            }
            (true, false) => Some("DELETED"),
            (false, false) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::index::tests::{entry, list};
    use super::super::label_selector;
    use super::*;

    fn told(cursor: &mut Cursor, index: &Index) -> Vec<String> {
        let events = std::iter::from_fn(|| cursor.next(index).unwrap());
        events.map(|Event { kind, entry, .. }| format!("{kind} {}", entry.brief.uid)).collect()
    }

    #[test]
    fn a_second_list_tells_only_what_changed() {
        let mut index = Index::default();
        list(&mut index, &[("a", 1), ("b", 2), ("c", 3)]);
        let mut cursor = Cursor::new(&index, ArchiveFilter::default(), 0);
        assert_eq!(told(&mut cursor, &index), ["ADDED a", "ADDED b", "ADDED c"]);
        list(&mut index, &[("a", 1), ("b", 4)]);
        assert_eq!(told(&mut cursor, &index), ["MODIFIED b", "DELETED c"]);
    }

    #[test]
    fn a_stale_cache_cannot_show_the_time_before_a_retry() {
        let mut index = Index::default();
        let mut cursor = Cursor::new(&index, ArchiveFilter::default(), 0);
        cursor.follow(entry("a", 5));
        let events = [4, 5, 6].map(|version| {
            index.see(entry("a", version));
            told(&mut cursor, &index).concat()
        });
        assert_eq!(events, ["", "", "MODIFIED a"]);
    }

    #[test]
    fn a_watch_sees_its_own_namespace_and_labels_only() {
        let mut index = Index::default();
        let filter = ArchiveFilter {
            namespace: Some("ns".into()),
            labels: label_selector("!done").unwrap(),
            ..Default::default()
        };
        let elsewhere = |namespace: &str, version| {
            let mut entry = entry(namespace, version);
            entry.brief.namespace = namespace.into();
            entry
        };
        [elsewhere("before", 1), entry("a", 2), elsewhere("other", 3)]
            .into_iter()
            .for_each(|it| index.see(it));
        let mut cursor = Cursor::new(&index, filter, 0);
        [entry("b", 4), elsewhere("other", 5)].into_iter().for_each(|it| index.see(it));
        assert_eq!(told(&mut cursor, &index), ["ADDED a", "ADDED b"]);
        index.see(Entry { labels: vec![("done".into(), "true".into())], ..entry("a", 6) });
        index.see_removal(elsewhere("other", 7));
        assert_eq!(told(&mut cursor, &index), ["DELETED a"]);
    }
}
