//! A CronWorkflow's decisions: which tick is due, whether it fires, and what the status then says.
//!
//! The object is the only state. A child is created first and recorded second, and one that is found
//! unrecorded is recorded then. That is enough to fire once, since neither the history limits nor a TTL
//! delete a child before [`is_recorded`] holds.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::time::Duration;

use serde_json::{Value, json};
use tiphys_cluster::Kind;
use tiphys_lang::tags::{self, Unresolved};
use tiphys_lang::{MapScope, Seed, expr, gofmt, when};
use tiphys_model::json::list;
use tiphys_model::{Phase, Time, labels};

use super::child::Child;
use super::timetable::{self, Timetable};
use crate::objects::{text, time};

const LAST_SCHEDULE: &str = "cronworkflows.argoproj.io/last-used-schedule";
const COMPLETED: &str = "cronworkflows.argoproj.io/completed";
const SPEC_ERROR: &str = "SpecError";
const SPEC_WARNING: &str = "SpecWarning";
const SUBMISSION_ERROR: &str = "SubmissionError";

/// However short its starting deadline, a tick is given this long to be noticed.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
/// An error may quote a user's text, and the object has to stay small.
const MESSAGE_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Time,
    /// When this leader began to watch the cron.
    pub since: Time,
    /// Covers a change of leader: a tick no older than this is late, and not missed.
    pub grace: Duration,
}

#[derive(Debug, PartialEq)]
pub struct Firing {
    pub tick: Time,
    /// The children that `Replace` terminates first.
    pub replaced: Vec<Child>,
}

/// One look at a CronWorkflow. Call [`Self::next_firing`] and report its fate until there is none, write
/// [`Self::patch`], and only then delete the [`Self::surplus`].
pub struct Pass<'a> {
    cron: &'a Value,
    children: Vec<Child>,
    clock: Clock,
    /// `None` if a schedule cannot be read.
    timetable: Option<Timetable>,
    /// Every tick up to here has been fired or passed over.
    cursor: Time,
    last_scheduled: Option<Time>,
    succeeded: i64,
    failed: i64,
    stopped: bool,
    spec_error: Option<String>,
    spec_warning: Option<String>,
    submission_error: Option<String>,
    counts: TickCounts,
    missed: Option<Time>,
}

/// What became of the ticks of one pass, for metrics.
#[derive(Clone, Copy, Default)]
pub struct TickCounts {
    /// `Forbid` or `Replace` came into play.
    pub overlaps: u64,
    pub invalid: u64,
    pub refused: u64,
}

pub fn is_ours(cron: &Value, instance_id: Option<&str>) -> bool {
    let metadata = &cron["metadata"];
    metadata["labels"][labels::INSTANCE_ID].as_str() == instance_id && metadata["deletionTimestamp"].is_null()
}

/// Whether the cron's status has all that it needs of this finished child.
pub fn is_recorded(cron: &Value, child: &Child) -> bool {
    cron["metadata"]["uid"] != child.cron_uid || !was_active(cron, child) && child.tick <= Some(judged(cron))
}

fn was_active(cron: &Value, child: &Child) -> bool {
    list(&cron["status"]["active"]).iter().any(|active| active["uid"] == child.uid)
}

fn created_at(cron: &Value) -> Time {
    time(&cron["metadata"]["creationTimestamp"]).unwrap_or_default()
}

/// The cursor as it is stored. Argo's controller leaves only `lastScheduledTime`.
fn judged(cron: &Value) -> Time {
    let marks = [&cron["metadata"]["annotations"][labels::LAST_TICK], &cron["status"]["lastScheduledTime"]];
    marks.into_iter().filter_map(time).fold(created_at(cron), Time::max)
}

impl<'a> Pass<'a> {
    /// `children` must have been read after `cron`.
    pub fn new(cron: &'a Value, mut children: Vec<Child>, clock: Clock) -> Self {
        let status = &cron["status"];
        let condition = |kind| list(&status["conditions"]).iter().find(|each| each["type"] == kind);
        children.retain(|child| cron["metadata"]["uid"] == child.cron_uid);
        let timetable = Timetable::new(&cron["spec"], created_at(cron));
        let mut pass = Self {
            cron,
            children: Vec::new(),
            clock,
            spec_error: timetable.as_ref().err().map(ToString::to_string),
            spec_warning: None,
            timetable: timetable.ok(),
            cursor: judged(cron),
            last_scheduled: time(&status["lastScheduledTime"]),
            succeeded: status["succeeded"].as_i64().unwrap_or(0),
            failed: status["failed"].as_i64().unwrap_or(0),
            stopped: status["phase"] == "Stopped",
            counts: TickCounts::default(),
            missed: None,
            submission_error: condition(SUBMISSION_ERROR).map(|each| text(&each["message"]).into()),
        };
        children.into_iter().for_each(|child| pass.take_in(child));
        let used = cron["metadata"]["annotations"][LAST_SCHEDULE].as_str();
        if used.is_some_and(|used| used != timetable::signature(&cron["spec"])) {
            // The past ticks of a new schedule were never missed.
            pass.cursor = pass.cursor.max(Time::from_secs(clock.now.as_secs()));
        }
        pass.check_stop();
        pass.missed = pass.overdue();
        pass
    }

    /// The latest tick that is too old to fire, and was never judged.
    fn overdue(&self) -> Option<Time> {
        let until = self.due().map_or(self.clock.now, |due| due - Duration::from_secs(1));
        let tick = self.timetable.as_ref()?.latest(self.cursor, until)?;
        let was_held = self.deadline().is_some() && tick - Duration::from_secs(1) == self.cursor;
        (!self.stopped && self.cron["spec"]["suspend"] != true && !was_held).then_some(tick)
    }

    fn take_in(&mut self, child: Child) {
        // A name with a time far ahead is somebody's copy, and must not put off the real ticks.
        let tick = child.tick.filter(|tick| *tick <= self.clock.now + self.clock.grace);
        let unrecorded = tick.filter(|tick| *tick > judged(self.cron));
        if let Some(tick) = unrecorded {
            self.cursor = self.cursor.max(tick);
            self.last_scheduled = self.last_scheduled.max(Some(tick));
        }
        if unrecorded.is_some() || was_active(self.cron, &child) {
            match child.outcome {
                Some(Phase::Succeeded) => self.succeeded = self.succeeded.saturating_add(1),
                Some(_) => self.failed = self.failed.saturating_add(1),
                None => {}
            }
        }
        self.children.push(child);
    }

    /// Gives the cron a `SpecError`. Its ticks are passed over.
    pub fn invalidate(&mut self, problem: String) {
        self.spec_error = Some(problem);
    }

    /// Gives the cron a `SpecWarning`, which holds up no tick.
    pub fn warn(&mut self, ignored: Option<String>) {
        self.spec_warning = ignored;
    }

    fn check_stop(&mut self) {
        let expression = text(&self.cron["spec"]["stopStrategy"]["expression"]);
        if !self.stopped && !expression.is_empty() {
            match expr::eval_bool(expression, &self.scope()) {
                Ok(stop) => self.stopped = stop,
                Err(error) => self.invalidate(format!("spec.stopStrategy.expression: {error}")),
            }
        }
    }

    fn scope(&self) -> MapScope {
        let metadata = &self.cron["metadata"];
        let seed = Seed::new(text(&self.cron["metadata"]["uid"])).at(self.cursor.0.to_be_bytes());
        let mut scope = MapScope { now: self.clock.now, seed, ..MapScope::default() };
        let mut set = |name: &str, value: Value| scope.vars.insert(format!("cronworkflow.{name}"), value);
        set("name", metadata["name"].clone());
        set("namespace", metadata["namespace"].clone());
        set("succeeded", self.succeeded.into());
        set("failed", self.failed.into());
        set("lastScheduledTime", self.last_scheduled.map(gofmt::rfc3339).into());
        for field in ["labels", "annotations"] {
            let map = metadata[field].as_object().cloned().unwrap_or_default();
            for (key, value) in &map {
                set(&format!("{field}.{key}"), value.clone());
            }
            set(&format!("{field}.json"), gofmt::to_json(&map.clone().into()).into());
            set(field, map.into());
        }
        scope
    }

    fn deadline(&self) -> Option<Duration> {
        let seconds = self.cron["spec"]["startingDeadlineSeconds"].as_u64().filter(|seconds| *seconds > 0);
        seconds.map(|seconds| Duration::from_secs(seconds).max(LEAST_PATIENCE))
    }

    /// The oldest tick that may still fire: any that is merely late, or else the latest that was missed.
    pub fn due(&self) -> Option<Time> {
        let (timetable, Clock { now, since, grace }) = (self.timetable.as_ref()?, self.clock);
        let patience = self.deadline().map_or(grace, |deadline| deadline.min(grace));
        let late = timetable.next_after(self.cursor.max(now - patience));
        late.filter(|tick| *tick <= now).or_else(|| {
            // A tick that this leader has seen is only delayed, however long the API server is away.
            let seen = since - grace;
            let earliest = match self.deadline() {
                Some(deadline) if self.last_scheduled.is_some() => now - deadline,
                Some(deadline) => (now - deadline).max(seen),
                None => seen,
            };
            timetable.latest(self.cursor.max(earliest), now)
        })
    }

    /// Passes over the due ticks that must not fire, and gives the first that must.
    pub fn next_firing(&mut self) -> Option<Firing> {
        let spec = &self.cron["spec"];
        while !self.stopped {
            let tick = self.due()?;
            let forbidden = spec["concurrencyPolicy"] == "Forbid" && self.active().next().is_some();
            if spec["suspend"] == true || forbidden {
                self.counts.overlaps += u64::from(forbidden);
                self.hold(tick);
                return None;
            }
            if self.spec_error.is_none() {
                match self.when() {
                    Ok(true) => {
                        let replaces =
                            |child: &&Child| spec["concurrencyPolicy"] == "Replace" && !child.leaving;
                        return Some(Firing {
                            tick,
                            replaced: self.active().filter(replaces).cloned().collect(),
                        });
                    }
                    Ok(false) => {}
                    Err(error) => self.refused(tick, format!("spec.when: {error}")),
                }
            }
            self.counts.invalid += u64::from(self.spec_error.is_some());
            self.missed = self.spec_error.as_ref().map(|_| tick).or(self.missed);
            self.cursor = tick;
        }
        None
    }

    /// With a starting deadline the latest tick stays due, and fires if the way clears in time.
    fn hold(&mut self, due: Time) {
        let later = self.timetable.as_ref().and_then(|timetable| timetable.latest(due, self.clock.now));
        let latest = later.unwrap_or(due);
        let stays = self.deadline().is_some() && self.last_scheduled.is_some();
        self.cursor = if stays { latest - Duration::from_secs(1) } else { latest };
    }

    fn when(&self) -> Result<bool, String> {
        let substituted = tags::render(text(&self.cron["spec"]["when"]), &self.scope(), Unresolved::Strict);
        when::evaluate_strict(&substituted.map_err(|error| error.to_string())?)
            .map_err(|error| error.to_string())
    }

    pub fn fired(&mut self, tick: Time, child: Option<Child>) {
        (self.cursor, self.last_scheduled, self.submission_error) = (tick, Some(tick), None);
        if self.cron["spec"]["concurrencyPolicy"] == "Replace" && self.active().next().is_some() {
            self.counts.overlaps += 1;
            self.children.iter_mut().for_each(|child| child.leaving |= child.outcome.is_none());
        }
        child.into_iter().for_each(|child| self.take_in(child));
        self.check_stop();
    }

    /// The tick can never have a child. As in Argo, that counts as a failure.
    pub fn refused(&mut self, tick: Time, reason: String) {
        (self.cursor, self.failed) = (tick, self.failed.saturating_add(1));
        self.counts.refused += 1;
        self.missed = Some(tick);
        self.delayed(reason);
        self.check_stop();
    }

    /// The tick stays due.
    pub fn delayed(&mut self, reason: String) {
        self.submission_error = Some(reason);
    }

    fn active(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.outcome.is_none())
    }

    /// The merge patch that records this pass, if the object is still as it was read. `None` if it
    /// would change nothing.
    pub fn patch(&self) -> Option<Value> {
        let metadata = &self.cron["metadata"];
        let reference = |child: &Child| {
            let (api_version, kind) = (Kind::Workflow.api_version(), Kind::Workflow.as_str());
            json!({"apiVersion": api_version, "kind": kind, "namespace": metadata["namespace"], "name": child.name, "uid": child.uid})
        };
        let errors = [
            (SPEC_ERROR, &self.spec_error),
            (SUBMISSION_ERROR, &self.submission_error),
            (SPEC_WARNING, &self.spec_warning),
        ];
        let conditions = errors.into_iter().filter_map(|(kind, message)| {
            let message = message.as_ref().map(|text| &text[..text.floor_char_boundary(MESSAGE_BYTES)])?;
            Some(json!({"type": kind, "status": "True", "message": message}))
        });
        let mut patch = json!({
            "metadata": {
                "annotations": {
                    LAST_SCHEDULE: timetable::signature(&self.cron["spec"]),
                    labels::LAST_TICK: gofmt::rfc3339(self.cursor),
                },
                "labels": {COMPLETED: self.stopped.then_some("true")},
            },
            "status": {
                "active": self.active().map(reference).collect::<Value>(),
                "conditions": conditions.collect::<Value>(),
                "lastScheduledTime": self.last_scheduled.map(gofmt::rfc3339),
                "succeeded": self.succeeded,
                "failed": self.failed,
                "phase": if self.stopped { "Stopped" } else { "Active" },
            },
        });
        changes(&patch, self.cron).then(|| {
            patch["metadata"]["resourceVersion"] = metadata["resourceVersion"].clone();
            patch
        })
    }

    /// The finished children beyond the history limits.
    pub fn surplus(&self) -> Vec<Child> {
        let limits = [(true, "successfulJobsHistoryLimit", 3), (false, "failedJobsHistoryLimit", 1)];
        let beyond = |(succeeded, field, default): (bool, &str, usize)| {
            let limit = self.cron["spec"][field].as_u64().and_then(|limit| limit.try_into().ok());
            let ended_so = |child: &&Child| {
                !child.leaving && child.outcome.is_some_and(|phase| (phase == Phase::Succeeded) == succeeded)
            };
            let mut finished: Vec<&Child> = self.children.iter().filter(ended_so).collect();
            finished.sort_by_key(|child| Reverse((child.finished_at, child.tick)));
            finished
                .into_iter()
                .skip(limit.unwrap_or(default))
                .filter(|child| !child.awaits_archiving)
                .cloned()
        };
        limits.into_iter().flat_map(beyond).collect()
    }

    pub fn counts(&self) -> TickCounts {
        self.counts
    }

    /// The latest tick that should have had a workflow and never will. Later passes may give it again.
    pub fn missed(&self) -> Option<Time> {
        self.missed
    }

    /// The next tick to come.
    pub fn wake_at(&self) -> Option<Time> {
        if self.stopped { None } else { self.timetable.as_ref()?.next_after(self.clock.now) }
    }
}

fn changes(patch: &Value, object: &Value) -> bool {
    match patch {
        Value::Object(fields) => fields.iter().any(|(field, value)| changes(value, &object[field])),
        value => value != object,
    }
}
