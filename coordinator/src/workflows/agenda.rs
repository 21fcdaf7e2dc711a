//! Which Workflow is visited next: one visit to a name at a time, the most urgent first, and all within
//! one budget of writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use tiphys_model::Run;

use super::object::Workflow;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// Short, so that work resumes soon after an outage. Few visits are under way at once, which bounds the load.
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name {
    pub namespace: String,
    pub name: String,
}

impl From<&Run> for Name {
    fn from(run: &Run) -> Self {
        Self { namespace: run.namespace.clone(), name: run.name.clone() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// A run has passed the barrier.
    Final,
    /// A user has done something, or a run's turn has come.
    Change,
    /// A cron has fired. Thousands may at once, and no user waits for those.
    Scheduled,
    /// A shard has committed. This waits until the object may be written again.
    Progress,
}

#[derive(Debug)]
pub(super) enum Sighting {
    Seen(Workflow),
    /// The object may be gone. Only a read can tell.
    Missed,
}

/// What a visit asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    /// Nothing is owed to this name.
    Forget,
    /// Progress is of no interest before this time.
    Rest(Instant),
    /// The status is out of date, and may be written at this time.
    Publish(Instant),
    Again,
    Trouble,
}

pub(super) struct Errand<M> {
    pub name: Name,
    pub urgency: Urgency,
    pub sighting: Option<Sighting>,
    /// Whether there is another reason for the visit than the sighting.
    pub nudged: bool,
    pub memory: M,
}

/// `M` is what visits remember of a name.
pub(super) struct Agenda<M> {
    entries: BTreeMap<Name, Entry<M>>,
    /// In order of urgency, and then of arrival.
    ready: BTreeSet<(Urgency, Instant, Name)>,
    later: BTreeSet<(Instant, Name)>,
    /// Writes that may be made now. Visits under way can take it below zero.
    budget: f64,
    budget_at: Instant,
    writes_a_second: f64,
}

struct Entry<M> {
    /// `None` during a visit.
    memory: Option<M>,
    wish: Option<Urgency>,
    sighting: Option<Sighting>,
    nudged: bool,
    /// When it is or was due, while it is in `later` or `ready`.
    due: Option<Instant>,
    quiet_until: Instant,
    backoff: Option<(Duration, Instant)>,
}

impl<M: Default> Agenda<M> {
    pub fn new(writes_a_second: u32, now: Instant) -> Self {
        let writes_a_second = f64::from(writes_a_second.max(1));
        let (entries, ready, later) = Default::default();
        Self { entries, ready, later, budget: writes_a_second, budget_at: now, writes_a_second }
    }

    /// Returns whether that is news.
    pub fn nudge(&mut self, name: &Name, urgency: Urgency, now: Instant) -> bool {
        self.entry(name, now).nudged = true;
        self.wish(name, urgency, now)
    }

    pub fn sight(&mut self, name: &Name, sighting: Sighting, now: Instant) {
        let is_tick = matches!(&sighting, Sighting::Seen(object) if object.is_new_from_cron());
        self.entry(name, now).sighting = Some(sighting);
        self.wish(name, if is_tick { Urgency::Scheduled } else { Urgency::Change }, now);
    }

    pub fn spend(&mut self) {
        self.budget -= 1.0;
    }

    pub fn due(&self) -> usize {
        self.ready.len()
    }

    /// The next errand that is at least as urgent as `least`, or else when to ask again.
    pub fn take(&mut self, least: Urgency, now: Instant) -> Result<Errand<M>, Option<Instant>> {
        while let Some((due, name)) = self.later.first().filter(|(due, _)| *due <= now).cloned() {
            self.later.pop_first();
            self.ready
                .extend(self.entries.get(&name).and_then(|entry| entry.wish).map(|wish| (wish, due, name)));
        }
        let earned = now.saturating_duration_since(self.budget_at).as_secs_f64() * self.writes_a_second;
        (self.budget, self.budget_at) = ((self.budget + earned).min(self.writes_a_second), now);
        if self.ready.first().is_none_or(|(urgency, ..)| *urgency > least) {
            return Err(self.later.first().map(|(due, _)| *due));
        }
        if self.budget < 1.0 {
            return Err(Some(now + Duration::from_secs_f64((1.001 - self.budget) / self.writes_a_second)));
        }
        let (urgency, _, name) = self.ready.pop_first().ok_or(None)?;
        let entry = self.entries.get_mut(&name).ok_or(Some(now))?;
        (entry.wish, entry.due) = (None, None);
        let (sighting, nudged) = (entry.sighting.take(), std::mem::take(&mut entry.nudged));
        Ok(Errand { name, urgency, sighting, nudged, memory: entry.memory.take().unwrap_or_default() })
    }

    pub fn finish(&mut self, name: &Name, urgency: Urgency, memory: M, next: Next, now: Instant) {
        let entry = self.entry(name, now);
        entry.memory = Some(memory);
        let last_backoff = entry.backoff.take();
        let again = match next {
            Next::Forget if entry.wish.is_none() => return drop(self.entries.remove(name)),
            Next::Forget => None,
            Next::Rest(until) | Next::Publish(until) => {
                entry.quiet_until = until;
                (next == Next::Publish(until)).then_some(Urgency::Progress)
            }
            Next::Again => Some(urgency.min(Urgency::Change)),
            Next::Trouble => {
                let pause = last_backoff.map_or(FIRST_BACKOFF, |(pause, _)| (pause * 2).min(LONGEST_BACKOFF));
                entry.backoff = Some((pause, now + pause));
                Some(urgency)
            }
        };
        entry.nudged |= again.is_some();
        if let Some(wish) = entry.wish.take().into_iter().chain(again).min() {
            self.wish(name, wish, now);
        }
    }

    fn entry(&mut self, name: &Name, now: Instant) -> &mut Entry<M> {
        self.entries.entry(name.clone()).or_insert_with(|| Entry {
            memory: Some(M::default()),
            wish: None,
            sighting: None,
            nudged: false,
            due: None,
            quiet_until: now,
            backoff: None,
        })
    }

    fn wish(&mut self, name: &Name, urgency: Urgency, now: Instant) -> bool {
        let Some(entry) =
            self.entries.get_mut(name).filter(|entry| entry.wish.is_none_or(|wish| urgency < wish))
        else {
            return false;
        };
        if let Some((wish, due)) = entry.wish.replace(urgency).zip(entry.due.take()) {
            self.ready.remove(&(wish, due, name.clone()));
            self.later.remove(&(due, name.clone()));
        }
        if entry.memory.is_some() {
            let quiet = (urgency == Urgency::Progress).then_some(entry.quiet_until);
            let due = quiet.max(entry.backoff.map(|(_, until)| until)).map_or(now, |due| due.max(now));
            entry.due = Some(due);
            self.later.insert((due, name.clone()));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn name(name: &str) -> Name {
        Name { namespace: "n".into(), name: name.into() }
    }

    fn take(agenda: &mut Agenda<()>, now: Instant) -> Option<String> {
        agenda.take(Urgency::Progress, now).ok().map(|errand| errand.name.name)
    }

    #[test]
    fn final_phases_get_a_scarce_budget_first() {
        let now = Instant::now();
        let mut agenda = Agenda::new(1, now);
        agenda.spend();
        agenda.nudge(&name("progress"), Urgency::Progress, now);
        agenda.nudge(&name("change"), Urgency::Change, now);
        agenda.nudge(&name("final"), Urgency::Final, now);
        assert_eq!(take(&mut agenda, now), None);
        for (seconds, expected) in (1..).zip(["final", "change", "progress"]) {
            assert_eq!(take(&mut agenda, now + seconds * SECOND).as_deref(), Some(expected));
            agenda.spend();
            assert_eq!(take(&mut agenda, now + seconds * SECOND), None);
        }
    }

    #[test]
    fn a_submitted_workflow_goes_before_those_that_crons_have_just_made() {
        let now = Instant::now();
        let mut agenda = Agenda::new(100, now);
        let seen = |labels| Sighting::Seen(serde_json::json!({"metadata": {"labels": labels}}).into());
        agenda.nudge(&name("progress"), Urgency::Progress, now);
        agenda.sight(&name("tick"), seen(serde_json::json!({tiphys_model::labels::CRON_WORKFLOW: "c"})), now);
        agenda.sight(&name("user"), seen(serde_json::json!({})), now + SECOND);
        let order = [(); 3].map(|()| take(&mut agenda, now + SECOND).unwrap());
        assert_eq!(order, ["user", "tick", "progress"]);
    }

    #[test]
    fn what_happens_during_a_visit_earns_another_after_it() {
        let (now, a) = (Instant::now(), name("a"));
        let mut agenda = Agenda::new(100, now);
        agenda.nudge(&a, Urgency::Change, now);
        assert!(take(&mut agenda, now).is_some());
        agenda.sight(&a, Sighting::Missed, now);
        assert_eq!(take(&mut agenda, now), None);
        agenda.finish(&a, Urgency::Change, (), Next::Forget, now);
        assert!(take(&mut agenda, now).is_some());
        agenda.finish(&a, Urgency::Change, (), Next::Forget, now);
        assert!(agenda.entries.is_empty());
    }

    #[test]
    fn progress_waits_out_the_quiet_time_and_a_final_phase_does_not() {
        let (now, a) = (Instant::now(), name("a"));
        let mut agenda = Agenda::new(100, now);
        agenda.finish(&a, Urgency::Change, (), Next::Rest(now + SECOND), now);
        agenda.nudge(&a, Urgency::Progress, now);
        assert_eq!(agenda.take(Urgency::Progress, now).err(), Some(Some(now + SECOND)));
        agenda.nudge(&a, Urgency::Final, now);
        assert!(take(&mut agenda, now).is_some());
        assert_eq!(take(&mut agenda, now + SECOND), None);
    }

    #[test]
    fn trouble_is_tried_again_ever_more_slowly_and_for_ever() {
        let (mut now, a) = (Instant::now(), name("a"));
        let mut agenda = Agenda::new(100, now);
        for millis in [100, 200, 400, 800, 1600, 3000, 3000] {
            agenda.finish(&a, Urgency::Final, (), Next::Trouble, now);
            assert_eq!(take(&mut agenda, now + Duration::from_millis(millis - 1)), None);
            now += Duration::from_millis(millis);
            assert!(take(&mut agenda, now).is_some());
        }
    }
}
