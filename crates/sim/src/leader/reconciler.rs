//! The shell around the real work queue, start queue and lifecycle, for one leader's term.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tiphys_coordinator::Name;
use tiphys_coordinator::decide::lifecycle::{
    Action, Controller, Failure, Lifecycle, Reply, Step, WatchEvent,
};
use tiphys_coordinator::decide::{Instruction, StartQueue, Urgency, WorkItem, WorkQueue};
use tiphys_model::{Phase, RunId, Time};

use crate::event::{Event, ToReconciler};
use crate::objects::WorkflowWrite;
use crate::world::World;

const WRITES_A_SECOND: u32 = 200;
const VERSION_POLL: Duration = Duration::from_secs(3);

pub struct Reconciler {
    term: u64,
    controller: Arc<Controller>,
    work: WorkQueue,
    start: StartQueue,
    under_way: BTreeMap<Name, (Urgency, Lifecycle)>,
    /// The actions that wait for the mailbox.
    sent: Vec<(Name, Action)>,
    alarm: Option<Instant>,
    /// Raised by each list, which drops the events that are on their way.
    watch: u64,
    /// When the watch's last event arrives. None overtakes it.
    watch_busy_until: Time,
    /// How late the watch shows the writes that are made before this time.
    watch_lag: (Duration, Time),
    /// Of the runs that have started and are not settled, as last polled.
    versions: BTreeMap<RunId, i64>,
    next_version_poll: Time,
}

impl Reconciler {
    pub fn new(world: &mut World, term: u64, controller: Arc<Controller>, parallelism: Option<u32>) -> Self {
        let mut reconciler = Self {
            term,
            controller,
            work: WorkQueue::new(WRITES_A_SECOND, world.clock.read().instant),
            start: StartQueue::new(parallelism, None),
            under_way: BTreeMap::new(),
            sent: Vec::new(),
            alarm: None,
            watch: 0,
            watch_busy_until: world.now(),
            watch_lag: (Duration::ZERO, world.now()),
            versions: BTreeMap::new(),
            next_version_poll: world.now(),
        };
        for run in world.database.runs.all().filter(|run| !run.settled) {
            if !run.phase.is_terminal() {
                reconciler.start.enter(run.into(), run.phase == Phase::Running);
            }
            reconciler.enqueue(world, run.id, Urgency::Progress);
        }
        reconciler.list(world);
        reconciler
    }

    /// Begins a new watch, and finds the objects that went while nobody watched.
    pub fn list(&mut self, world: &mut World) {
        (self.watch, self.watch_busy_until) = (self.watch + 1, world.now());
        for object in world.objects.workflows().cloned().collect::<Vec<_>>() {
            self.watch(world, WorkflowWrite { object, is_gone: false });
        }
        for run in world.database.runs.all().filter(|run| run.object_exists) {
            if world.objects.by_uid(&run.uid).is_none() {
                self.work.handle_event(&run.into(), WatchEvent::Missing, world.clock.read().instant);
            }
        }
        self.dispatch(world);
    }

    pub fn watch(&mut self, world: &mut World, write: WorkflowWrite) {
        let (lag, until) = self.watch_lag;
        let delay = if world.now() < until { lag } else { world.latency() };
        self.watch_busy_until = self.watch_busy_until.max(world.now() + delay);
        let event = Event::Reconciler(self.term, ToReconciler::Watched(self.watch, write));
        world.events.add(self.watch_busy_until, event);
    }

    pub fn delay_watch(&mut self, now: Time, length: Duration) {
        self.watch_lag = (length, now + length);
    }

    pub fn handle_watched(&mut self, world: &mut World, watch: u64, write: WorkflowWrite) {
        let WorkflowWrite { object, is_gone } = write;
        if watch == self.watch && (is_gone || object.needs_reconciling()) {
            let name = object.name();
            let event = if is_gone { WatchEvent::Missing } else { WatchEvent::Seen(object) };
            self.work.handle_event(&name, event, world.clock.read().instant);
            self.dispatch(world);
        }
    }

    /// Looks for commands, and for the commits and barriers whose hints were lost.
    pub fn poll(&mut self, world: &mut World) {
        for run in world.database.runs.unanswered().filter_map(|pending| pending.run) {
            self.enqueue(world, run.id, Urgency::Change);
        }
        if world.now() >= self.next_version_poll {
            self.next_version_poll = world.now() + VERSION_POLL;
            let before = std::mem::replace(&mut self.versions, world.database.run_versions());
            for (run, version) in self.versions.clone() {
                if before.get(&run) != Some(&version) {
                    self.enqueue(world, run, if version < 0 { Urgency::Final } else { Urgency::Progress });
                }
            }
        }
        self.dispatch(world);
    }

    pub fn enqueue(&mut self, world: &World, run: RunId, urgency: Urgency) {
        let name = world.database.run(run).into();
        self.work.enqueue(&name, urgency, world.clock.read().instant);
    }

    pub fn dispatch(&mut self, world: &mut World) {
        let now = world.clock.read().instant;
        loop {
            match self.work.take(Urgency::Progress, now) {
                Ok(WorkItem { name, urgency, trigger, cache }) => {
                    let lifecycle =
                        Lifecycle::new(self.controller.clone(), name.clone(), cache, trigger, world.now());
                    self.step(world, name, urgency, lifecycle);
                }
                Err(Some(wake)) if self.alarm.is_none_or(|alarm| alarm <= now || wake < alarm) => {
                    self.alarm = Some(wake);
                    let delay = wake.saturating_duration_since(now) + Duration::from_millis(1);
                    return world.after(delay, Event::Reconciler(self.term, ToReconciler::Alarm));
                }
                Err(_) => return,
            }
        }
    }

    pub fn handle_result(
        &mut self,
        world: &mut World,
        name: Name,
        action: Action,
        result: Result<Reply, Failure>,
    ) {
        let (urgency, mut lifecycle) = self.under_way.remove(&name).expect("an action has a lifecycle");
        lifecycle.handle(action, result, world.now());
        self.step(world, name, urgency, lifecycle);
        self.dispatch(world);
    }

    /// For the mailbox's next batch. [`Self::handle_batch`] must follow.
    pub fn instructions(&self) -> impl Iterator<Item = Instruction> {
        self.sent.iter().flat_map(|(_, action)| match action {
            Action::Send(instruction) => vec![Instruction::clone(instruction)],
            Action::SendEdits(edits) => edits.clone(),
            _ => unreachable!("{action:?} is not for the mailbox"),
        })
    }

    pub fn handle_batch(&mut self, world: &mut World, is_known_to_have_landed: bool) {
        for (name, action) in std::mem::take(&mut self.sent) {
            let result = if is_known_to_have_landed { Ok(Reply::Done) } else { Err(Failure::Database) };
            self.handle_result(world, name, action, result);
        }
        self.dispatch(world);
    }

    /// Goes on until the lifecycle is done, or must wait for something.
    fn step(&mut self, world: &mut World, name: Name, urgency: Urgency, mut lifecycle: Lifecycle) {
        loop {
            let action = match lifecycle.step(world.now()) {
                Step::Act(action) => action,
                Step::Done(requeue) => {
                    return self.work.finish(
                        &name,
                        urgency,
                        lifecycle.finish(requeue),
                        world.clock.read().instant,
                    );
                }
            };
            let reply = match &action {
                Action::JoinQueue(ticket) => {
                    self.start.enter(ticket.clone(), false);
                    self.give_turns(world);
                    Reply::Turn(self.start.is_admitted(ticket.run))
                }
                Action::LeaveQueue(run) => {
                    self.start.leave(*run);
                    self.give_turns(world);
                    Reply::Done
                }
                Action::WarnOfForeign => panic!("{name} is taken for another controller's"),
                Action::Send(_) | Action::SendEdits(_) => {
                    self.sent.push((name.clone(), action));
                    world.notify_leader();
                    break;
                }
                _ => {
                    let delay = world.latency();
                    world.after(
                        delay,
                        Event::Reconciler(self.term, ToReconciler::Perform(name.clone(), action)),
                    );
                    break;
                }
            };
            lifecycle.handle(action, Ok(reply), world.now());
        }
        self.under_way.insert(name, (urgency, lifecycle));
    }

    fn give_turns(&mut self, world: &World) {
        self.start.admit().into_iter().for_each(|run| self.enqueue(world, run, Urgency::Change));
    }
}
