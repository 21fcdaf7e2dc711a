//! sprig's dates. Its "local" zone is UTC here.

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

use super::function;
use crate::expr::Result;
use crate::expr::context::Context;
use crate::expr::function::{Args, Function, ok};
use crate::expr::time::{self, SECOND, ZERO_TIME};
use crate::expr::value::Value;
use crate::gofmt::{self, layout};

const ISO_DATE: &str = "2006-01-02";

pub(super) const FUNCTIONS: &[Function] = &[
    function("now", 0..=0, |cx, _| ok(cx.now())),
    function("date", 2..=2, |cx, a| format(cx, a.text(0)?, a.at(1), "UTC")),
    function("dateInZone", 3..=3, |cx, a| format(cx, a.text(0)?, a.at(1), a.text(2)?)),
    function("htmlDate", 1..=1, |cx, a| format(cx, ISO_DATE, a.at(0), "UTC")),
    function("htmlDateInZone", 2..=2, |cx, a| format(cx, ISO_DATE, a.at(0), a.text(1)?)),
    function("dateModify", 2..=2, |_, a| ok(time::add(a.time(1)?, time::duration(a.text(0)?).unwrap_or(0)))),
    function("mustDateModify", 2..=2, |_, a| ok(time::add(a.time(1)?, time::duration(a.text(0)?)?))),
    function("toDate", 2..=2, |_, a| {
        time::parse(a.text(1)?, &[a.text(0)?], &TimeZone::UTC).or_else(|_| ok(from_seconds(ZERO_TIME)))
    }),
    function("mustToDate", 2..=2, |_, a| time::parse(a.text(1)?, &[a.text(0)?], &TimeZone::UTC)),
    function("unixEpoch", 1..=1, |_, a| ok(layout::unix_seconds(a.time(0)?).to_string())),
    function("ago", 1..=1, |cx, a| {
        ok(time::snap(&time::between(&moment(cx, a.at(0)), &cx.now()), SECOND, true)?.to_string())
    }),
    function("duration", 1..=1, |_, a| {
        let seconds = match a.at(0) {
            Value::Int64(seconds) => *seconds,
            other => other.as_text().and_then(|text| text.parse().ok()).unwrap_or(0),
        };
        ok(Value::Duration(seconds.wrapping_mul(SECOND)).to_string())
    }),
    function("durationRound", 1..=1, |cx, a| {
        let nanos = match a.at(0) {
            Value::Int64(nanos) => *nanos,
            Value::Text(text) => time::duration(text).unwrap_or(0),
            Value::Time(then) => Args::of(&[time::between(then, &cx.now())]).duration(0)?,
            _ => 0,
        };
        ok(in_largest_unit(nanos.unsigned_abs()))
    }),
];

/// A unit counts only once it is exceeded, so one hour is `60m`.
fn in_largest_unit(nanos: u64) -> String {
    const DAY: u64 = 24 * 3600;
    let units = [(365 * DAY, "y"), (30 * DAY, "mo"), (DAY, "d"), (3600, "h"), (60, "m"), (1, "s")];
    let mut units = units.into_iter().map(|(seconds, name)| (seconds * SECOND.unsigned_abs(), name));
    units
        .find(|(unit, _)| nanos > *unit)
        .map_or("0s".to_owned(), |(unit, name)| format!("{}{name}", nanos / unit))
}

fn format(cx: &Context<'_>, layout: &str, value: &Value, zone: &str) -> Result<Value> {
    time::format(
        cx,
        &moment(cx, value).with_time_zone(gofmt::time_zone(zone).unwrap_or(TimeZone::UTC)),
        layout,
    )
}

/// sprig takes a time or Unix seconds, and the present for anything else, text included.
fn moment(cx: &Context<'_>, value: &Value) -> Zoned {
    let time = match value {
        Value::Time(time) => Some(Zoned::clone(time)),
        Value::Int(seconds) | Value::Int64(seconds) => from_seconds(*seconds),
        _ => None,
    };
    time.unwrap_or_else(|| cx.now())
}

fn from_seconds(seconds: i64) -> Option<Zoned> {
    Timestamp::from_second(seconds).ok().map(|time| time.to_zoned(TimeZone::UTC))
}
