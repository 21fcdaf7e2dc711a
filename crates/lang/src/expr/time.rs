//! Times and durations: expr's functions that make them, and the methods that Go gives them.

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, Zoned};

use super::context::Context;
use super::function::{Args, Function, function, ok};
use super::value::Value;
use super::{Result, fail, sprig};
use crate::duration::parse_nanos;
use crate::gofmt::{self, excerpt, layout};

pub(super) const SECOND: i64 = 1_000_000_000;

/// Go's zero time, the start of the year 1, in Unix seconds.
pub(super) const ZERO_TIME: i64 = -62_135_596_800;

/// What `date` tries when it is given no layout.
const LAYOUTS: &[&str] = &[
    "2006-01-02",
    "15:04:05",
    "2006-01-02 15:04:05",
    layout::RFC3339,
    "02 Jan 06 15:04 MST",
    "Monday, 02-Jan-06 15:04:05 MST",
    "Mon, 02 Jan 2006 15:04:05 MST",
];

pub(super) const FUNCTIONS: &[Function] = &[
    function("now", 0..=1, |cx, a| if a.has(0) { in_zone(&cx.now(), a, 0) } else { ok(cx.now()) }),
    function("duration", 1..=1, |_, a| duration(a.text(0)?).map(Value::Duration)),
    function("date", 1..=3, |_, a| date(a)),
    function("timezone", 1..=1, |_, a| zone(a.text(0)?).map(Value::Zone)),
];

pub(super) const METHODS: &[Function] = &[
    function("Year", 0..=0, |_, a| ok(i64::from(a.time(0)?.year()))),
    function("Month", 0..=0, |_, a| {
        a.time(0).map(|time| Value::Named(time.month(), layout::month_name(time)))
    }),
    function("Day", 0..=0, |_, a| ok(i64::from(a.time(0)?.day()))),
    function("Hour", 0..=0, |_, a| ok(i64::from(a.time(0)?.hour()))),
    function("Minute", 0..=0, |_, a| ok(i64::from(a.time(0)?.minute()))),
    function("Second", 0..=0, |_, a| ok(i64::from(a.time(0)?.second()))),
    function("Nanosecond", 0..=0, |_, a| ok(i64::from(a.time(0)?.subsec_nanosecond()))),
    function("YearDay", 0..=0, |_, a| ok(i64::from(a.time(0)?.day_of_year()))),
    function("Weekday", 0..=0, |_, a| {
        a.time(0).map(|time| Value::Named(time.weekday().to_sunday_zero_offset(), layout::weekday_name(time)))
    }),
    function("Unix", 0..=0, |_, a| unix(a, SECOND)),
    function("UnixMilli", 0..=0, |_, a| unix(a, 1_000_000)),
    function("UnixMicro", 0..=0, |_, a| unix(a, 1_000)),
    function("UnixNano", 0..=0, |_, a| unix(a, 1)),
    function("IsZero", 0..=0, |_, a| ok(since_zero(a.time(0)?) == 0)),
    function("Format", 1..=1, |cx, a| format(cx, a.time(0)?, a.text(1)?)),
    function("Add", 1..=1, |_, a| ok(add(a.time(0)?, a.duration(1)?))),
    function("AddDate", 3..=3, |_, a| {
        add_date(a.time(0)?, a.int(1)?, a.int(2)?, a.int(3)?)
            .map_or_else(|| fail("the date is out of range"), ok)
    }),
    function("Sub", 1..=1, |_, a| ok(between(a.time(1)?, a.time(0)?))),
    function("Before", 1..=1, |_, a| ok(a.time(0)? < a.time(1)?)),
    function("After", 1..=1, |_, a| ok(a.time(0)? > a.time(1)?)),
    function("Equal", 1..=1, |_, a| ok(compare(a)?.is_eq())),
    function("Compare", 1..=1, |_, a| ok(compare(a)? as i64)),
    function("UTC", 0..=0, |_, a| ok(a.time(0)?.with_time_zone(TimeZone::UTC))),
    function("Local", 0..=0, |_, a| ok(a.time(0)?.with_time_zone(TimeZone::UTC))),
    function("Location", 0..=0, |_, a| Ok(Value::Zone(a.time(0)?.time_zone().clone()))),
    function("In", 1..=1, |_, a| in_zone(a.time(0)?, a, 1)),
    // Of the several results that these two have in Go, an expression gets the first.
    function("Zone", 0..=0, |cx, a| format(cx, a.time(0)?, "MST")),
    function("ISOWeek", 0..=0, |_, a| ok(i64::from(a.time(0)?.date().iso_week_date().year()))),
    function("IsDST", 0..=0, |_, a| {
        a.time(0).and_then(|time| ok(time.time_zone().to_offset_info(time.timestamp()).dst().is_dst()))
    }),
    function("Truncate", 1..=1, |_, a| snap(a.at(0), a.duration(1)?, false)),
    function("Round", 1..=1, |_, a| snap(a.at(0), a.duration(1)?, true)),
    function("String", 0..=0, |_, a| ok(a.at(0).to_string())),
    function("Hours", 0..=0, |_, a| in_units(a, 3600 * SECOND)),
    function("Minutes", 0..=0, |_, a| in_units(a, 60 * SECOND)),
    function("Seconds", 0..=0, |_, a| in_units(a, SECOND)),
    function("Milliseconds", 0..=0, |_, a| ok(a.duration(0)? / 1_000_000)),
    function("Microseconds", 0..=0, |_, a| ok(a.duration(0)? / 1_000)),
    function("Nanoseconds", 0..=0, |_, a| ok(a.duration(0)?)),
    function("Abs", 0..=0, |_, a| Ok(Value::Duration(a.duration(0)?.saturating_abs()))),
];

fn in_zone(time: &Zoned, a: Args<'_>, index: usize) -> Result<Value> {
    match a.at(index) {
        Value::Zone(zone) => ok(time.with_time_zone(zone.clone())),
        _ => a.wrong(index, "a timezone()"),
    }
}

/// Versions have `Equal` and `Compare` too.
fn compare(a: Args<'_>) -> Result<std::cmp::Ordering> {
    if let Value::Version(_) = a.at(0) { sprig::compare_versions(a) } else { Ok(a.time(0)?.cmp(a.time(1)?)) }
}

pub(super) fn add(time: &Zoned, nanos: i64) -> Zoned {
    time.saturating_add(SignedDuration::from_nanos(nanos))
}

/// Saturates at 292 years, as in Go.
pub(super) fn between(from: &Zoned, to: &Zoned) -> Value {
    Value::Duration((since_zero(to) - since_zero(from)).clamp(i64::MIN.into(), i64::MAX.into()) as i64)
}

pub(super) fn duration(text: &str) -> Result<i64> {
    parse_nanos(text).or_else(|error| fail(error.to_string()))
}

pub(super) fn format(cx: &Context<'_>, time: &Zoned, layout: &str) -> Result<Value> {
    cx.afford(layout.len(), 2)?;
    ok(layout::format(time, layout))
}

pub(super) fn parse(text: &str, layouts: &[&str], zone: &TimeZone) -> Result<Value> {
    let time = layouts.iter().find_map(|form| layout::parse(text, form, zone));
    time.map_or_else(|| fail(format!("{:?} is not a date in the expected layout", excerpt(text))), ok)
}

/// Moves a time or a duration to a multiple of `unit`: the nearest, or else the one towards zero.
pub(super) fn snap(value: &Value, unit: i64, nearest: bool) -> Result<Value> {
    let correction = |nanos: i128| {
        let over = (nanos % i128::from(unit.max(1))) as i64;
        if nearest && over.abs() >= unit.max(1) - over.abs() { over.signum() * unit - over } else { -over }
    };
    match value {
        Value::Time(time) => ok(add(time, correction(since_zero(time)))),
        Value::Duration(nanos) => Ok(Value::Duration(nanos.saturating_add(correction((*nanos).into())))),
        other => fail(format!("expected a time or a duration, got {}", other.describe())),
    }
}

fn since_zero(time: &Zoned) -> i128 {
    time.timestamp().as_nanosecond() - i128::from(ZERO_TIME) * i128::from(SECOND)
}

fn zone(name: &str) -> Result<TimeZone> {
    gofmt::time_zone(name).map_or_else(|| fail(format!("unknown time zone {:?}", excerpt(name))), Ok)
}

fn date(a: Args<'_>) -> Result<Value> {
    let zone = zone(a.text_or(2, "UTC")?)?;
    if a.has(1) { parse(a.text(0)?, &[a.text(1)?], &zone) } else { parse(a.text(0)?, LAYOUTS, &zone) }
}

fn unix(a: Args<'_>, unit: i64) -> Result<Value> {
    ok(a.time(0)?.timestamp().as_nanosecond().div_euclid(unit.into()) as i64)
}

fn in_units(a: Args<'_>, unit: i64) -> Result<Value> {
    let nanos = a.duration(0)?;
    ok((nanos / unit) as f64 + (nanos % unit) as f64 / unit as f64)
}

/// Go carries an overflowing day into the next month: 31 October and a month is 1 December.
fn add_date(time: &Zoned, years: i64, months: i64, days: i64) -> Option<Zoned> {
    let months = Span::new().try_months(years.checked_mul(12)?.checked_add(months)?).ok()?;
    let days = Span::new().try_days(days.checked_add(i64::from(time.day()) - 1)?).ok()?;
    let date: Date = time.date().first_of_month().checked_add(months).ok()?.checked_add(days).ok()?;
    date.to_datetime(time.time()).to_zoned(time.time_zone().clone()).ok()
}
