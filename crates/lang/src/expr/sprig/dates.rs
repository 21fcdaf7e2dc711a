//! sprig's dates. Its "local" zone is UTC here.

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

use crate::expr::Result;
use crate::expr::context::Context;
use crate::expr::function::{Function, function, ok};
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
        let seconds = a.at(0).as_int().or_else(|| a.at(0).as_text()?.parse().ok()).unwrap_or(0);
        ok(Value::Duration(seconds.wrapping_mul(SECOND)).to_string())
    }),
];

fn format(cx: &Context<'_>, layout: &str, value: &Value, zone: &str) -> Result<Value> {
    time::format(
        cx,
        &moment(cx, value).with_time_zone(gofmt::time_zone(zone).unwrap_or(TimeZone::UTC)),
        layout,
    )
}

/// sprig takes a time or Unix seconds, and the present for anything else. Manifests pass
/// `workflow.creationTimestamp` and mean it, so RFC 3339 text counts as the time that it names.
fn moment(cx: &Context<'_>, value: &Value) -> Zoned {
    let time = match value {
        Value::Time(time) => Some(Zoned::clone(time)),
        Value::Int(seconds) => from_seconds(*seconds),
        Value::Text(text) => layout::parse(text, layout::RFC3339, &TimeZone::UTC),
        _ => None,
    };
    time.unwrap_or_else(|| cx.now())
}

fn from_seconds(seconds: i64) -> Option<Zoned> {
    Timestamp::from_second(seconds).ok().map(|time| time.to_zoned(TimeZone::UTC))
}
