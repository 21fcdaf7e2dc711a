//! A CronWorkflow's schedule, in the dialect of robfig/cron, which Argo uses.

#[cfg(test)]
mod tests;

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use tiphys_model::Time;

use crate::{duration, gofmt};

/// Long enough to reach the next 29 February, even across 2100.
const HORIZON_YEARS: i16 = 8;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CronError {
    #[error("cron schedule {spec:?} is malformed: {reason}")]
    Malformed { spec: String, reason: String },
    #[error("unknown time zone {0:?}: use an IANA name such as Europe/Paris")]
    UnknownTimeZone(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Schedule(Kind);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Kind {
    Every { seconds: i64 },
    Calendar(Calendar, TimeZone),
}

impl Schedule {
    /// Reads five fields or an `@` form. The zone is that of a `CRON_TZ=` prefix, else `timezone`,
    /// else UTC.
    pub fn parse(spec: &str, timezone: Option<&str>) -> Result<Schedule, CronError> {
        let malformed = |reason| CronError::Malformed { spec: gofmt::excerpt(spec), reason };
        let (zone, fields) = match spec.strip_prefix("CRON_TZ=").or_else(|| spec.strip_prefix("TZ=")) {
            Some(rest) => rest.split_once(' ').unwrap_or((rest, "")),
            None => (timezone.unwrap_or(""), spec),
        };
        let zone = gofmt::time_zone(zone).ok_or_else(|| CronError::UnknownTimeZone(gofmt::excerpt(zone)))?;
        if let Some(period) = fields.trim().strip_prefix("@every ") {
            let period = duration::parse_go(period).map_err(|error| malformed(error.to_string()))?;
            return Ok(Schedule(Kind::Every { seconds: period.as_secs().max(1).cast_signed() }));
        }
        Ok(Schedule(Kind::Calendar(Calendar::parse(fields.trim()).map_err(malformed)?, zone)))
    }

    /// The seconds between the ticks of an `@every` schedule.
    pub fn period(&self) -> Option<i64> {
        match self.0 {
            Kind::Every { seconds } => Some(seconds),
            Kind::Calendar(..) => None,
        }
    }

    /// The first tick strictly after `t`, or `None` if there never is one, as for 30 February.
    ///
    /// A tick is any instant at which the wall clock matches. So a time that daylight saving
    /// removes is skipped, and one that it repeats fires twice.
    pub fn next_after(&self, t: Time) -> Option<Time> {
        let second = t.as_secs();
        let next = match &self.0 {
            Kind::Every { seconds } => second + seconds,
            Kind::Calendar(calendar, zone) => {
                calendar.first_from(Timestamp::from_second(second + 1).ok()?, zone)?.as_second()
            }
        };
        next.checked_mul(1000).map(Time)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Calendar {
    minutes: Set,
    hours: Set,
    days: Set,
    months: Set,
    weekdays: Set,
}

impl Calendar {
    fn parse(spec: &str) -> Result<Calendar, String> {
        let spec = match spec {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            _ if spec.starts_with('@') => {
                return Err(
                    "expected @yearly, @monthly, @weekly, @daily, @hourly or @every DURATION".to_owned()
                );
            }
            _ => spec,
        };
        let fields: Vec<_> = spec.split_whitespace().collect();
        let [minutes, hours, days, months, weekdays] = fields[..] else {
            return Err(format!(
                "expected 5 fields (minute, hour, day, month, weekday), found {}",
                fields.len()
            ));
        };
        Ok(Calendar {
            minutes: MINUTE.parse(minutes)?,
            hours: HOUR.parse(hours)?,
            days: DAY.parse(days)?,
            months: MONTH.parse(months)?,
            weekdays: WEEKDAY.parse(weekdays)?,
        })
    }

    /// Searches one stretch of constant offset at a time.
    fn first_from(&self, mut from: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let last_year = zone.to_datetime(from).year() + HORIZON_YEARS;
        loop {
            let offset = zone.to_offset(from);
            let tick = offset.to_timestamp(self.first_on_clock(offset.to_datetime(from), last_year)?).ok()?;
            match zone.following(from).next().map(|transition| transition.timestamp()) {
                Some(change) if change <= tick => from = change,
                _ => return Some(tick),
            }
        }
    }

    fn first_on_clock(&self, from: DateTime, last_year: i16) -> Option<DateTime> {
        let from = from.checked_add(SignedDuration::from_secs(59)).ok()?;
        let (mut date, mut earliest) = (from.date(), (from.hour(), from.minute()));
        while date.year() <= last_year {
            if self.includes(date) {
                let hours = (earliest.0..24).filter(|hour| self.hours.has(*hour));
                let mut times = hours.flat_map(|hour| (0..60).map(move |minute| (hour, minute)));
                if let Some((hour, minute)) = times.find(|time| *time >= earliest && self.minutes.has(time.1))
                {
                    return Some(date.at(hour, minute, 0, 0));
                }
            }
            (date, earliest) = (date.tomorrow().ok()?, (0, 0));
        }
        None
    }

    /// When both the day and the weekday are restricted, either is enough.
    fn includes(&self, date: Date) -> bool {
        let (day, weekday) =
            (self.days.has(date.day()), self.weekdays.has(date.weekday().to_sunday_zero_offset()));
        self.months.has(date.month())
            && if self.days.star || self.weekdays.star { day && weekday } else { day || weekday }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Set {
    bits: u64,
    star: bool,
}

impl Set {
    fn has(self, value: i8) -> bool {
        self.bits >> value & 1 == 1
    }
}

struct Field {
    name: &'static str,
    min: usize,
    max: usize,
    /// Names for the values from `min` up.
    words: &'static [&'static str],
}

const MINUTE: Field = Field { name: "minute", min: 0, max: 59, words: &[] };
const HOUR: Field = Field { name: "hour", min: 0, max: 23, words: &[] };
const DAY: Field = Field { name: "day", min: 1, max: 31, words: &[] };
const MONTH: Field = Field {
    name: "month",
    min: 1,
    max: 12,
    words: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
};
const WEEKDAY: Field =
    Field { name: "weekday", min: 0, max: 6, words: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] };

impl Field {
    fn parse(&self, text: &str) -> Result<Set, String> {
        let mut set = Set::default();
        for part in text.split(',').filter(|part| !part.is_empty()) {
            let (range, step) =
                part.split_once('/').map_or((part, None), |(range, step)| (range, Some(step)));
            let star = matches!(range, "*" | "?");
            let (low, high) = match range.split_once('-') {
                Some((low, high)) => (self.value(low)?, self.value(high)?),
                None if star => (self.min, self.max),
                None if step.is_some() => (self.value(range)?, self.max),
                None => (self.value(range)?, self.value(range)?),
            };
            if low > high {
                return Err(format!("the {} range {low}-{high} runs backwards", self.name));
            }
            let Ok(step @ 1..) = step.unwrap_or("1").parse::<usize>() else {
                return Err(format!("the {} step must be a positive number", self.name));
            };
            set.star |= star && step == 1;
            set.bits = (low..=high).step_by(step).fold(set.bits, |bits, value| bits | 1 << value);
        }
        Ok(set)
    }

    fn value(&self, text: &str) -> Result<usize, String> {
        let Field { name, min, max, words } = *self;
        let named = words.iter().position(|word| word.eq_ignore_ascii_case(text)).map(|index| index + min);
        let value = named.or_else(|| text.parse().ok()).filter(|value| (min..=max).contains(value));
        value.ok_or_else(|| format!("the {name} must be from {min} to {max}, not {:?}", gofmt::excerpt(text)))
    }
}
