//! Workflow objects: admitting them, taking in clients' edits, and publishing their status.
//!
//! All work on one name is done by one visit at a time, which compares the object with the run's record
//! and closes the gap. A visit may stop at any point, since the next starts from the same two truths.

mod admission;
mod agenda;
mod commands;
mod edits;
mod object;
mod publish;
mod retry;
mod visit;
mod watch;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use dashmap::DashMap;
use futures::FutureExt;
use tiphys_model::{Phase, Picture, Run, RunId};
use tokio::sync::Notify;
use tokio::task::JoinSet;

pub(crate) use self::admission::look_up_references;
use self::agenda::{Agenda, Errand, Next, Sighting};
pub(crate) use self::agenda::{Name, Urgency};
pub(crate) use self::object::is_object_name;
use self::visit::Memory;
use crate::census::Glance;
use crate::decide::Queue;
use crate::term::{Term, lock};
use crate::{Config, metrics};

/// Visits at once. They mostly wait, on the API server or on one of the database's few connections.
const VISITS: usize = 32;

pub(crate) struct Workflows {
    agenda: Mutex<Agenda<Memory>>,
    stirred: Notify,
    queue: Mutex<Queue>,
    /// Of the runs that are not settled.
    names: DashMap<RunId, Name>,
    glances: DashMap<RunId, Glance>,
}

impl Workflows {
    /// Takes over the `unsettled` runs, and with them the writes that the last leader still owed.
    pub fn new(config: &Config, unsettled: &[Run]) -> Self {
        let workflows = Self {
            agenda: Mutex::new(Agenda::new(config.status_qps, Instant::now())),
            stirred: Notify::new(),
            queue: Mutex::new(
                Queue::new(config.parallelism, config.namespace_parallelism)
                    .awaiting_limits(config.namespace.is_none()),
            ),
            names: unsettled.iter().map(|run| (run.id, Name::from(run))).collect(),
            glances: DashMap::new(),
        };
        for run in unsettled {
            if run.phase.is_terminal() {
                workflows.nudge_run(run.id, Urgency::Final);
            } else {
                lock(&workflows.queue).enter(run.into(), run.phase == Phase::Running);
                workflows.nudge_run(run.id, Urgency::Progress);
            }
        }
        workflows
    }

    /// Asks for a visit, which also brings the status up to date.
    pub fn nudge(&self, name: &Name, urgency: Urgency) {
        if lock(&self.agenda).nudge(name, urgency, Instant::now()) {
            self.stirred.notify_one();
        }
    }

    pub fn nudge_run(&self, run: RunId, urgency: Urgency) {
        if let Some(name) = self.names.get(&run).map(|name| name.clone()) {
            self.nudge(&name, urgency);
        }
    }

    fn sight(&self, name: &Name, sighting: Sighting) {
        lock(&self.agenda).sight(name, sighting, Instant::now());
        self.stirred.notify_one();
    }

    /// Changes the queue, and returns the runs whose turn has come.
    fn requeue(&self, change: impl FnOnce(&mut Queue)) -> Vec<RunId> {
        let mut queue = lock(&self.queue);
        change(&mut queue);
        queue.admit()
    }

    /// Changes the queue, and asks for a visit to each run whose turn has come.
    fn release(&self, change: impl FnOnce(&mut Queue)) {
        self.requeue(change).into_iter().for_each(|run| self.nudge_run(run, Urgency::Change));
    }

    /// Queues the run if it is not queued yet, and says whether it may start.
    fn has_turn(&self, run: &Run) -> bool {
        let admitted = self.requeue(|queue| queue.enter(run.into(), false));
        admitted.into_iter().filter(|id| *id != run.id).for_each(|id| self.nudge_run(id, Urgency::Change));
        lock(&self.queue).is_admitted(run.id)
    }

    fn glance_at(&self, picture: &Picture) {
        let halted_since = self.glances.get(&picture.run.id).and_then(|glance| glance.halted_since);
        self.glances.insert(picture.run.id, Glance::new(picture, halted_since));
    }

    /// Nothing more is owed to this generation of the run.
    fn retire(&self, run: &Run) {
        self.names.remove(&run.id);
        let halted_since = self.glances.remove(&run.id).and_then(|(_, glance)| glance.halted_since);
        metrics::finished(run.phase, halted_since.map(|since| since.elapsed()));
    }

    pub fn glances(&self) -> Vec<Glance> {
        self.glances.iter().map(|glance| glance.clone()).collect()
    }

    /// How many runs wait their turn to start, and how many names wait for a visit.
    pub fn backlog(&self) -> (usize, usize) {
        let queued = lock(&self.queue).waiting();
        (queued, lock(&self.agenda).due())
    }
}

pub(crate) fn spawn(term: &Arc<Term>, tasks: &mut JoinSet<()>) {
    tasks.spawn(dispatch(term.clone()));
    tasks.spawn(watch::workflows(term.clone()));
    tasks.spawn(watch::namespaces(term.clone()));
    tasks.spawn(watch::commands(term.clone()));
    tasks.spawn(watch::versions(term.clone()));
}

async fn dispatch(term: Arc<Term>) {
    let workflows = &term.workflows;
    let mut visits = JoinSet::new();
    loop {
        let mut alarm = None;
        while visits.len() < VISITS {
            // Ticks and progress leave half the places free, so that what is urgent never queues behind it.
            let least = if visits.len() < VISITS / 2 { Urgency::Progress } else { Urgency::Change };
            match lock(&workflows.agenda).take(least, Instant::now()) {
                Ok(errand) => drop(visits.spawn(run_errand(term.clone(), errand))),
                Err(later) => {
                    alarm = later;
                    break;
                }
            }
        }
        tokio::select! {
            () = workflows.stirred.notified() => {}
            Some(_) = visits.join_next() => {}
            () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now).into()), if alarm.is_some() => {}
        }
    }
}

/// A panic costs one workflow a delay, and the others nothing.
async fn run_errand(term: Arc<Term>, errand: Errand<Memory>) {
    let Errand { name, urgency, sighting, nudged, mut memory } = errand;
    let visit = visit::pay(&term, &name, &mut memory, sighting, nudged);
    let next = std::panic::AssertUnwindSafe(visit).catch_unwind().await.unwrap_or_else(|_| {
        tracing::error!(workflow = %name, "a visit has panicked");
        memory = Memory::default();
        Next::Trouble
    });
    lock(&term.workflows.agenda).finish(&name, urgency, memory, next, Instant::now());
}
