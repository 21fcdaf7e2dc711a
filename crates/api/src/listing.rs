//! Lists of workflows: those in the cluster, unfinished and newest first, and then the archive.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::Value;
use tiphys_cluster::{Kind, found};
use tiphys_model::Run;
use tiphys_store::ArchiveFilter;

use crate::call::Call;
use crate::error::Result;
use crate::mirror::{Entry, admits, label_selector};
use crate::outbox::Charge;

/// How much of a list is made ready before its client has read the part before.
pub const BATCH_BYTES: usize = 128 << 10;
/// About as much, in runs of the archive.
const BATCH_RUNS: usize = 250;

pub struct Request {
    /// Its `labels` are filled in from `selector`.
    pub filter: ArchiveFilter,
    pub selector: Option<String>,
    pub offset: usize,
    /// `None` for every item.
    pub limit: Option<usize>,
}

pub enum Item {
    Live(Arc<Entry>),
    Archived(Box<Run>),
}

/// A page, or a whole list, that is read a batch at a time.
pub struct Listing {
    live: VecDeque<Arc<Entry>>,
    /// `None` once the archive has no more to give.
    archive: Option<ArchiveFilter>,
    /// How many runs of the archive come before the next batch's.
    skipped: usize,
    /// How many more the page takes.
    room: usize,
    /// The offset after a full page.
    end: usize,
    has_more: bool,
    pub resource_version: String,
    _charge: Option<Charge>,
}

impl Listing {
    pub fn of_archive(Request { mut filter, selector, offset, limit }: Request) -> Result<Self> {
        filter.labels = label_selector(selector.as_deref().unwrap_or_default())?;
        let room = limit.unwrap_or(usize::MAX);
        Ok(Self {
            live: VecDeque::new(),
            archive: Some(filter),
            skipped: offset,
            room,
            end: offset.saturating_add(room),
            has_more: false,
            resource_version: String::new(),
            _charge: None,
        })
    }

    pub async fn of_all(call: &Call, request: Request) -> Result<Self> {
        let ours = narrowed(call, request.filter.clone(), request.selector.as_deref())?;
        let mut listing = Self::of_archive(request)?;
        catch_up(call).await?;
        call.api.mirror.read(|index| {
            let mut admitted = index.ranked().filter(|entry| admits(&ours, entry));
            listing.skipped -= admitted.by_ref().take(listing.skipped).count();
            listing.live = admitted.by_ref().take(listing.room).cloned().collect();
            listing.room -= listing.live.len();
            listing.has_more = listing.room == 0 && admitted.next().is_some();
            listing.resource_version = index.version().to_string();
        });
        listing._charge = Some(call.api.outbox.charge(listing.live.capacity() * size_of::<Arc<Entry>>()));
        let archive = if listing.has_more { None } else { listing.archive.take() };
        listing.archive = archive.map(|filter| ArchiveFilter { only_deleted: true, ..filter });
        Ok(listing)
    }

    /// `None` at the end.
    pub async fn batch(&mut self, call: &Call) -> Result<Option<Vec<Item>>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(entry) = self.live.pop_front()
        {
            bytes += entry.bytes;
            batch.push(Item::Live(entry));
        }
        if !batch.is_empty() {
            return Ok(Some(batch));
        }
        let Some(filter) = self.archive.take() else { return Ok(None) };
        let wanted = self.room.min(BATCH_RUNS) + 1;
        let mut runs =
            call.api.store.archive().runs(&filter, std::mem::take(&mut self.skipped), wanted).await?;
        self.has_more = runs.len() > self.room;
        runs.truncate(self.room);
        self.room -= runs.len();
        let last = if self.has_more { None } else { runs.last() };
        self.archive = last.map(|last| ArchiveFilter { before: Some(last.id), ..filter.clone() });
        if filter.only_deleted {
            call.api.mirror.read(|index| {
                let live = |run: &Run| index.get(&(run.namespace.clone(), run.name.clone()));
                runs.retain(|run| live(run).is_none_or(|entry| entry.brief.uid != run.uid));
            });
        }
        Ok(Some(runs.into_iter().map(|run| Item::Archived(run.into())).collect()))
    }

    /// The offset of the next page, once this one has been read.
    pub fn next_page(&self) -> Option<String> {
        self.has_more.then(|| self.end.to_string())
    }
}

/// The newest Workflow of the namespace. Of those made in one second, it is the last to have been seen.
pub async fn latest(call: &Call) -> Result<Option<Value>> {
    let ours = narrowed(call, ArchiveFilter::default(), None)?;
    catch_up(call).await?;
    let latest = call.api.mirror.read(|index| {
        let admitted =
            index.named_after(ours.namespace.as_deref(), None).filter(|entry| admits(&ours, entry));
        admitted.max_by_key(|entry| (entry.brief.created_at, entry.born)).cloned()
    });
    let Some(latest) = latest else { return Ok(None) };
    Ok(found(call.objects.get(Kind::Workflow, &latest.brief.namespace, &latest.brief.name).await)?)
}

/// The filter, with the caller's label selector, narrowed to the guard's namespace and to this Tiphys.
pub fn narrowed(call: &Call, filter: ArchiveFilter, selector: Option<&str>) -> Result<ArchiveFilter> {
    let mut labels = label_selector(selector.unwrap_or_default())?;
    labels.terms.extend(label_selector(&call.api.instance_selector())?.terms);
    Ok(ArchiveFilter { namespace: call.namespace(), labels, ..filter })
}

/// Fails unless Kubernetes lets the caller list the namespace's Workflows.
pub async fn catch_up(call: &Call) -> Result<()> {
    call.api.mirror.catch_up(&*call.objects, call.namespace().as_deref()).await
}
