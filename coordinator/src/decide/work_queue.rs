//! Which Workflow is reconciled next: each name by one task at a time, the most urgent first, and all within
//! one budget of writes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::cron_starts::CronStarts;
use super::lifecycle::{Cache, Reconciled, Requeue, RunStart, Trigger, WatchEvent};
use crate::name::Name;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// Short, so that work resumes soon after an outage. Few names are reconciled at once, which bounds the load.
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A run has passed the barrier.
    Final,
    /// A user has done something, or a run's turn has come.
    Change,
    /// A cron has fired. Thousands may at once, and no user waits for those.
    Scheduled,
    /// A shard has committed. This waits until the object may be written again.
    Progress,
}

/// To be handed back to [`WorkQueue::finish`].
pub struct WorkItem {
    pub name: Name,
    pub urgency: Urgency,
    pub trigger: Trigger,
    pub cache: Cache,
}

pub struct WorkQueue {
    entries: BTreeMap<Name, Entry>,
    ready: BTreeSet<Ready>,
    later: BTreeSet<(Instant, Name)>,
    cron_starts: CronStarts,
    /// Namespaces take turns at [`Urgency::Scheduled`]. This one had the last.
    last_scheduled: String,
    /// Writes that may be made now. Reconciliations under way can take it below zero.
    budget: f64,
    budget_at: Instant,
    writes_a_second: f64,
}

/// Sorts by urgency, then by namespace where those take turns, and then by arrival.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Ready {
    urgency: Urgency,
    turn: String,
    /// `None` only in the bounds of a search.
    item: Option<(Instant, Name)>,
}

impl Ready {
    fn new(urgency: Urgency, due: Instant, name: &Name) -> Self {
        let turn = if urgency == Urgency::Scheduled { name.namespace.clone() } else { String::new() };
        Self { urgency, turn, item: Some((due, name.clone())) }
    }
}

struct Entry {
    /// `None` while the name is being reconciled.
    cache: Option<Cache>,
    /// `None` if nothing calls for that.
    urgency: Option<Urgency>,
    trigger: Trigger,
    /// When it is or was due, while it is in `later` or `ready`.
    due: Option<Instant>,
    quiet_until: Instant,
    backoff: Option<(Duration, Instant)>,
}

impl WorkQueue {
    pub fn new(writes_a_second: u32, now: Instant) -> Self {
        let writes_a_second = f64::from(writes_a_second.max(1));
        Self {
            entries: BTreeMap::new(),
            ready: BTreeSet::new(),
            later: BTreeSet::new(),
            cron_starts: CronStarts::default(),
            last_scheduled: String::new(),
            budget: writes_a_second,
            budget_at: now,
            writes_a_second,
        }
    }

    /// This and the two below return whether [`Self::take`] may now give another answer.
    pub fn enqueue(&mut self, name: &Name, urgency: Urgency, now: Instant) -> bool {
        self.entry(name, now).trigger.is_requested = true;
        self.raise(name, urgency, now)
    }

    pub fn handle_event(&mut self, name: &Name, event: WatchEvent, now: Instant) -> bool {
        let is_tick = matches!(&event, WatchEvent::Seen(object) if object.is_new_from_cron());
        self.entry(name, now).trigger.event = Some(event);
        self.raise(name, if is_tick { Urgency::Scheduled } else { Urgency::Change }, now)
    }

    /// A shard of the name's run has committed.
    pub fn handle_commit(&mut self, name: &Name, now: Instant) -> bool {
        self.cron_starts.handle_commit(name) | self.enqueue(name, Urgency::Progress, now)
    }

    pub fn spend(&mut self) {
        self.budget -= 1.0;
    }

    pub fn due(&self) -> usize {
        self.ready.len()
    }

    /// The next that is at least as urgent as `least`, or else when to ask again.
    pub fn take(&mut self, least: Urgency, now: Instant) -> Result<WorkItem, Option<Instant>> {
        while let Some((due, name)) = self.later.first().filter(|(due, _)| *due <= now).cloned() {
            self.later.pop_first();
            let urgency = self.entries.get(&name).and_then(|entry| entry.urgency);
            self.ready.extend(urgency.map(|urgency| Ready::new(urgency, due, &name)));
        }
        let earned = now.saturating_duration_since(self.budget_at).as_secs_f64() * self.writes_a_second;
        (self.budget, self.budget_at) = ((self.budget + earned).min(self.writes_a_second), now);
        let Some(next) = self.first_ready(now).filter(|next| next.urgency <= least) else {
            let later = self.later.first().map(|(due, _)| *due);
            return Err(later.into_iter().chain(self.cron_starts.next_end(now)).min());
        };
        if self.budget < 1.0 {
            return Err(Some(now + Duration::from_secs_f64((1.001 - self.budget) / self.writes_a_second)));
        }
        let next = next.clone();
        self.ready.remove(&next);
        let (urgency, (_, name)) = (next.urgency, next.item.ok_or(Some(now))?);
        if urgency == Urgency::Scheduled {
            self.last_scheduled = next.turn;
            self.cron_starts.begin(&name, now);
        }
        let entry = self.entries.get_mut(&name).ok_or(Some(now))?;
        (entry.urgency, entry.due) = (None, None);
        let (trigger, cache) = (std::mem::take(&mut entry.trigger), entry.cache.take().unwrap_or_default());
        Ok(WorkItem { name, urgency, trigger, cache })
    }

    pub fn finish(&mut self, name: &Name, urgency: Urgency, reconciled: Reconciled, now: Instant) {
        let Reconciled { cache, requeue, start } = reconciled;
        let could_not_begin = urgency == Urgency::Scheduled && start != RunStart::Begun;
        if could_not_begin || start == RunStart::Over || requeue == Requeue::Never {
            self.cron_starts.end(name);
        }
        let entry = self.entry(name, now);
        entry.cache = Some(cache);
        let last_backoff = entry.backoff.take();
        let again = match requeue {
            Requeue::Never if entry.urgency.is_none() => return drop(self.entries.remove(name)),
            Requeue::Never => None,
            Requeue::OnProgress(quiet) | Requeue::After(quiet) => {
                entry.quiet_until = now + quiet;
                (requeue == Requeue::After(quiet)).then_some(Urgency::Progress)
            }
            Requeue::Now => Some(urgency.min(Urgency::Change)),
            Requeue::Backoff => {
                let pause = last_backoff.map_or(FIRST_BACKOFF, |(pause, _)| (pause * 2).min(LONGEST_BACKOFF));
                entry.backoff = Some((pause, now + pause));
                Some(urgency)
            }
        };
        entry.trigger.is_requested |= again.is_some();
        if let Some(urgency) = entry.urgency.take().into_iter().chain(again).min() {
            self.raise(name, urgency, now);
        }
    }

    fn first_ready(&self, now: Instant) -> Option<&Ready> {
        let first_from = |urgency, turn| self.ready.range(Ready { urgency, turn, item: None }..).next();
        let first = self.ready.first()?;
        if first.urgency != Urgency::Scheduled {
            return Some(first);
        }
        let after = |namespace: &str| {
            // The least text that sorts after it.
            let next = first_from(Urgency::Scheduled, format!("{namespace}\0"));
            next.filter(|next| next.urgency == Urgency::Scheduled).unwrap_or(first)
        };
        // At most one namespace is at its own limit, so the one after it decides.
        let next = after(&self.last_scheduled);
        let scheduled =
            [next, after(&next.turn)].into_iter().find(|it| self.cron_starts.has_room(&it.turn, now));
        scheduled.or_else(|| first_from(Urgency::Progress, String::new()))
    }

    fn entry(&mut self, name: &Name, now: Instant) -> &mut Entry {
        self.entries.entry(name.clone()).or_insert_with(|| Entry {
            cache: Some(Cache::default()),
            urgency: None,
            trigger: Trigger::default(),
            due: None,
            quiet_until: now,
            backoff: None,
        })
    }

    /// Returns whether the name was not yet as urgent.
    fn raise(&mut self, name: &Name, urgency: Urgency, now: Instant) -> bool {
        let Some(entry) = self.entries.get_mut(name).filter(|it| it.urgency.is_none_or(|old| urgency < old))
        else {
            return false;
        };
        if let Some((old, due)) = entry.urgency.replace(urgency).zip(entry.due.take()) {
            self.ready.remove(&Ready::new(old, due, name));
            self.later.remove(&(due, name.clone()));
        }
        if entry.cache.is_some() {
            let quiet = (urgency == Urgency::Progress).then_some(entry.quiet_until);
            let due = quiet.max(entry.backoff.map(|(_, until)| until)).map_or(now, |due| due.max(now));
            entry.due = Some(due);
            self.later.insert((due, name.clone()));
        }
        true
    }
}

#[cfg(test)]
mod tests;
