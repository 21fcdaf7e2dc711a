//! When a CronWorkflow ticks. Every leader computes the same ticks from the object alone.

use std::time::Duration;

use serde_json::Value;
use tiphys_lang::cron::{CronError, Schedule};
use tiphys_model::Time;
use tiphys_model::json::list;

pub struct Timetable {
    schedules: Vec<Schedule>,
    /// `@every` counts from here, and not from whenever a process started.
    origin: Time,
}

/// `schedules`, and the `schedule` of older manifests.
fn texts(spec: &Value) -> impl Iterator<Item = &str> {
    let listed = list(&spec["schedules"]).iter();
    listed.chain([&spec["schedule"]]).filter_map(Value::as_str).filter(|text| !text.is_empty())
}

/// The schedules as Argo's `last-used-schedule` annotation spells them.
pub fn signature(spec: &Value) -> String {
    let zone = spec["timezone"].as_str().filter(|zone| !zone.is_empty());
    let prefix = zone.map(|zone| format!("CRON_TZ={zone} ")).unwrap_or_default();
    texts(spec).map(|text| format!("{prefix}{text}")).collect::<Vec<_>>().join(",")
}

impl Timetable {
    pub fn new(spec: &Value, origin: Time) -> Result<Self, CronError> {
        let schedules = texts(spec).map(|text| Schedule::parse(text, spec["timezone"].as_str()));
        Ok(Self { schedules: schedules.collect::<Result<_, _>>()?, origin })
    }

    /// The first tick strictly after `time`. Ticks of several schedules that coincide are one.
    pub fn next_after(&self, time: Time) -> Option<Time> {
        let next = |schedule: &Schedule| match schedule.period() {
            Some(period) => {
                let past = (time.as_secs() - self.origin.as_secs()).div_euclid(period);
                schedule.next_after(Time::from_secs(self.origin.as_secs() + past * period))
            }
            None => schedule.next_after(time),
        };
        self.schedules.iter().filter_map(next).min()
    }

    /// The last tick in `(after, until]`. It looks back in doubling spans, so a long gap costs little.
    pub fn latest(&self, after: Time, until: Time) -> Option<Time> {
        let mut span = Duration::from_secs(1);
        loop {
            let from = after.max(until - span);
            let ticks = std::iter::successors(self.next_after(from), |tick| self.next_after(*tick));
            match ticks.take_while(|tick| *tick <= until).last() {
                None if from > after => span *= 2,
                latest => return latest,
            }
        }
    }
}
