//! `ttlStrategy`: deleting a finished Workflow when its time is up. Its run stays in the archive.
//!
//! The time that a run was admitted with is stored with the rest of its clean-up. But a client may add or edit
//! the strategy at any moment, so the watch also sets a timer for each finished object that has one. Those need
//! no rows: the next leader's watch sets them again.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tiphys_cluster::{Kind, Objects, found};
use tiphys_engine::Program;
use tiphys_model::{Phase, Run, Source, Time, labels};
use tiphys_store::Store;

use super::progress::{POLL, Progress, TROUBLE_PAUSE, is_retried, read_spec};
use crate::cron;
use crate::decide::lifecycle::Workflow;
use crate::mutex::lock;
use crate::objects::{as_read, awaits_archiving, time};
use crate::trouble::{Reporter, Result};

/// Few strategies are ever edited. This lets the stored clean-up come first, which cancels the timer.
const TIMER_DELAY: Duration = Duration::from_secs(3);

/// As in Argo, Error is not a failure here.
fn expiry(strategy: &Value, phase: Phase, finished_at: Option<Time>) -> Option<Time> {
    let particular = match phase {
        Phase::Succeeded => strategy["secondsAfterSuccess"].as_i64(),
        Phase::Failed => strategy["secondsAfterFailure"].as_i64(),
        _ => None,
    };
    let seconds = particular.or(strategy["secondsAfterCompletion"].as_i64())?;
    Some(finished_at? + Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

/// When the run expires by its own strategy, its template's and the defaults, as they were at its admission.
pub(super) fn as_admitted(run: &Run, source: &Source, program: Option<&Program>) -> Option<Time> {
    let own = &source.workflow["spec"]["ttlStrategy"];
    let strategy = match (program, &source.defaults) {
        (Some(program), _) => &program.plan.spec["ttlStrategy"],
        // It was refused, and has no plan to read it from.
        (None, Some(defaults)) if own.is_null() => &defaults["spec"]["ttlStrategy"],
        (None, _) => own,
    };
    expiry(strategy, run.phase, run.finished_at)
}

/// When to look at each finished Workflow that has a strategy of its own.
#[derive(Default)]
pub(crate) struct TtlTimers(Mutex<Timers>);

#[derive(Default)]
struct Timers {
    by_uid: BTreeMap<String, Time>,
    by_time: BTreeSet<(Time, String)>,
}

impl Timers {
    fn set(&mut self, uid: &str, at: Option<Time>) {
        if let Some(before) = self.by_uid.remove(uid) {
            self.by_time.remove(&(before, uid.into()));
        }
        if let Some(at) = at {
            self.by_uid.insert(uid.into(), at);
            self.by_time.insert((at, uid.into()));
        }
    }
}

impl TtlTimers {
    pub fn handle_seen(&self, object: &Workflow) {
        let (mut timers, finished_at) = (lock(&self.0), time(&object["status"]["finishedAt"]));
        let at = match Phase::parse(object.phase()) {
            Some(phase) if object.is_completed() && !object.is_deleting() => {
                // If its own strategy has just been taken away, the one that it inherited may hold again.
                let had_timer = timers.by_uid.contains_key(object.uid());
                let own = expiry(&object["spec"]["ttlStrategy"], phase, finished_at);
                if own.is_none() && had_timer { finished_at } else { own }
            }
            _ => None,
        };
        timers.set(object.uid(), at.map(|at| at + TIMER_DELAY));
    }

    pub fn handle_left(&self, object: &Workflow) {
        lock(&self.0).set(object.uid(), None);
    }

    /// The UID of an object whose timer has run out.
    fn take_due(&self, now: Time) -> Option<String> {
        let mut timers = lock(&self.0);
        let (_, uid) = timers.by_time.first().filter(|(at, _)| *at <= now)?.clone();
        timers.set(&uid, None);
        Some(uid)
    }

    /// Unless the watch has set an earlier time meanwhile.
    fn put_back(&self, uid: &str, at: Time) {
        let mut timers = lock(&self.0);
        let at = timers.by_uid.get(uid).map_or(at, |set| at.min(*set));
        timers.set(uid, Some(at));
    }
}

#[derive(Clone)]
pub(crate) struct Expirer {
    pub store: Store,
    pub objects: Arc<dyn Objects>,
    pub instance_id: Option<String>,
}

impl Expirer {
    pub async fn serve(self, timers: Arc<TtlTimers>, reporter: Reporter) {
        loop {
            while let Some(uid) = timers.take_due(Time::now()) {
                match self.expire_by_uid(&uid).await {
                    Ok(Progress::NotBefore(later)) => timers.put_back(&uid, later),
                    Ok(_) => {}
                    Err(trouble) => {
                        reporter.report("deleting a Workflow whose TTL has passed", trouble);
                        timers.put_back(&uid, Time::now() + TROUBLE_PAUSE);
                        // Or an outage would cost a request for each that is due.
                        tokio::time::sleep(POLL).await;
                    }
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn expire_by_uid(&self, uid: &str) -> Result<Progress> {
        // Without a run, another controller or database has finished it.
        let Some(run) = self.store.runs().by_uid(uid).await? else { return Ok(Progress::Done) };
        if !run.settled {
            return Ok(if run.phase.is_terminal() {
                Progress::NotBefore(Time::now() + POLL)
            } else {
                Progress::Done
            });
        }
        let spec = read_spec(&self.store, &run).await?;
        let program = catch_unwind(AssertUnwindSafe(|| Program::new(run.id, spec.clone()).ok()));
        let admitted = as_admitted(&run, &spec.source, program.ok().flatten().as_ref());
        self.expire(&run, &spec.source, admitted).await
    }

    /// `admitted` is the time that holds unless a client has edited the strategy.
    pub(super) async fn expire(
        &self,
        run: &Run,
        source: &Source,
        admitted: Option<Time>,
    ) -> Result<Progress> {
        let object = found(self.objects.get(Kind::Workflow, &run.namespace, &run.name).await)?;
        // Every kind of retry changes the object before the run, so what is read here, and then named in the
        // delete, is this generation's or is spared.
        let Some(object) = object.filter(|object| object["metadata"]["uid"] == run.uid) else {
            return Ok(Progress::Done);
        };
        if is_retried(&self.store, run).await? {
            return Ok(Progress::Done);
        }
        if object["metadata"]["labels"][labels::COMPLETED] != "true"
            || awaits_archiving(&object)
            || cron::still_needs(&*self.objects, self.instance_id.as_deref(), &object).await?
        {
            return Ok(Progress::NotBefore(Time::now() + POLL));
        }
        let strategy = &object["spec"]["ttlStrategy"];
        let is_edited = *strategy != source.workflow["spec"]["ttlStrategy"];
        match if is_edited { expiry(strategy, run.phase, run.finished_at) } else { admitted } {
            None => return Ok(Progress::Done),
            Some(later) if later > Time::now() => return Ok(Progress::NotBefore(later)),
            Some(_) => {}
        }
        found(self.objects.delete(Kind::Workflow, &run.namespace, &run.name, &as_read(&object)).await)?;
        tracing::info!(namespace = run.namespace, workflow = run.name, "deleted, as its TTL has passed");
        Ok(Progress::Done)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn phase_picks_the_time_and_error_is_no_failure() {
        let all = json!({"secondsAfterSuccess": 1, "secondsAfterFailure": 2, "secondsAfterCompletion": 3});
        for (strategy, phase, expected) in [
            (&all, Phase::Succeeded, Some(101_000)),
            (&all, Phase::Failed, Some(102_000)),
            (&all, Phase::Error, Some(103_000)),
            (&json!({"secondsAfterFailure": 2}), Phase::Error, None),
            (&json!({"secondsAfterCompletion": -5}), Phase::Failed, Some(100_000)),
            (&json!({"secondsAfterCompletion": i64::MAX}), Phase::Failed, Some(i64::MAX)),
            (&json!("soon"), Phase::Succeeded, None),
        ] {
            assert_eq!(
                expiry(strategy, phase, Some(Time(100_000))),
                expected.map(Time),
                "{strategy} {phase}"
            );
        }
    }

    #[test]
    fn a_timer_follows_each_edit_and_a_retry_cancels_it() {
        let timers = TtlTimers::default();
        let see = |completed: &str, seconds: Option<u32>| {
            timers.handle_seen(&Workflow::from(json!({
                "metadata": {"uid": "u", "labels": {labels::COMPLETED: completed}},
                "spec": {"ttlStrategy": {"secondsAfterSuccess": seconds}},
                "status": {"phase": "Succeeded", "finishedAt": "1970-01-01T00:01:40Z"},
            })));
        };
        let is_due = |second| timers.take_due(Time::from_secs(second) + TIMER_DELAY).is_some();
        see("true", None);
        assert!(!is_due(9999));
        see("true", Some(500));
        see("true", Some(50));
        assert_eq!([is_due(149), is_due(150), is_due(9999)], [false, true, false]);
        see("true", Some(50));
        see("false", Some(50));
        assert!(!is_due(9999));
        see("true", Some(50));
        see("true", None);
        assert!(is_due(100));
    }
}
