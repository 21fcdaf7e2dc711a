//! sprig's arithmetic. It takes strings as numbers, and whatever it cannot read as zero.

use crate::expr::context::Context;
use crate::expr::function::{Args, Function, MANY, function, ok};
use crate::expr::value::Value;
use crate::expr::{Result, fail};
use crate::gofmt::parse_int;

pub(super) const FUNCTIONS: &[Function] = &[
    function("int", 1..=1, |_, a| ok(int(a.at(0)))),
    function("float64", 1..=1, |_, a| ok(float(a.at(0)))),
    function("atoi", 1..=1, |_, a| ok(a.text(0)?.parse().unwrap_or(0_i64))),
    function("toDecimal", 1..=1, |_, a| ok(i64::from_str_radix(&a.at(0).to_string(), 8).unwrap_or(0))),
    function("add1", 1..=1, |_, a| ok(int(a.at(0)).wrapping_add(1))),
    function("add", 0..=MANY, |_, a| ints(a, i64::wrapping_add)),
    function("sub", 2..=2, |_, a| ints(a, i64::wrapping_sub)),
    function("mul", 1..=MANY, |_, a| ints(a, i64::wrapping_mul)),
    function("div", 2..=2, |_, a| divide(a, i64::wrapping_div)),
    function("mod", 2..=2, |_, a| divide(a, i64::wrapping_rem)),
    function("max", 1..=MANY, |_, a| ints(a, i64::max)),
    function("min", 1..=MANY, |_, a| ints(a, i64::min)),
    function("add1f", 1..=1, |_, a| ok(add(float(a.at(0)), 1.0))),
    function("addf", 0..=MANY, |_, a| floats(a, add)),
    function("subf", 1..=MANY, |_, a| floats(a, |x, y| add(x, -y))),
    function("mulf", 1..=MANY, |_, a| floats(a, |x, y| rounded(x * y, places(x) + places(y)))),
    function("divf", 1..=MANY, |_, a| floats(a, quotient)),
    function("maxf", 1..=MANY, |_, a| floats(a, f64::max)),
    function("minf", 1..=MANY, |_, a| floats(a, f64::min)),
    function("ceil", 1..=1, |_, a| ok(float(a.at(0)).ceil())),
    function("floor", 1..=1, |_, a| ok(float(a.at(0)).floor())),
    function("round", 2..=3, |_, a| round(a)),
    function("until", 1..=1, |cx, a| a.int(0).and_then(|stop| cx.list(steps(0, stop, stop.signum())))),
    function("untilStep", 3..=3, |cx, a| cx.list(steps(a.int(0)?, a.int(1)?, a.int(2)?))),
    function("seq", 1..=3, sequence),
];

fn int(value: &Value) -> i64 {
    let Value::Text(text) = value else {
        return value.as_index().unwrap_or((*value == Value::Bool(true)).into());
    };
    let whole =
        text.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|byte| byte.is_ascii_digit()));
    let whole = whole.map_or(&**text, |(whole, _)| whole);
    // A leading zero means octal here, so "08" is no number at all.
    let octal = whole
        .trim_start_matches('-')
        .strip_prefix('0')
        .is_some_and(|rest| rest.starts_with(char::is_numeric));
    if octal { i64::from_str_radix(whole, 8).ok() } else { parse_int(whole) }.unwrap_or(0)
}

fn float(value: &Value) -> f64 {
    match value {
        Value::Text(text) => text.parse().unwrap_or(0.0),
        _ => value.as_float().unwrap_or((*value == Value::Bool(true)).into()),
    }
}

fn ints(a: Args<'_>, combine: fn(i64, i64) -> i64) -> Result<Value> {
    ok(a.0.iter().map(int).reduce(combine).unwrap_or(0))
}

fn divide(a: Args<'_>, combine: fn(i64, i64) -> i64) -> Result<Value> {
    if int(a.at(1)) == 0 { fail("division by zero") } else { ints(a, combine) }
}

fn floats(a: Args<'_>, combine: fn(f64, f64) -> f64) -> Result<Value> {
    ok(a.0.iter().map(float).reduce(combine).unwrap_or(0.0))
}

/// sprig computes in decimal, so that 0.1 and 0.2 make 0.3. Rounding to the places that the exact
/// result can have gives the same, as long as that result fits a float's digits.
fn add(x: f64, y: f64) -> f64 {
    rounded(x + y, places(x).max(places(y)))
}

/// Scaling both to integers first makes 0.3 by 0.1 exactly 3. sprig keeps sixteen places.
fn quotient(x: f64, y: f64) -> f64 {
    let scale = 10_f64.powi(places(x).max(places(y)).min(16) as i32);
    let whole = |float: f64| if places(float) <= 16 { (float * scale).round() } else { float * scale };
    rounded(whole(x) / whole(y), 16)
}

fn places(float: f64) -> usize {
    float.to_string().split_once('.').map_or(0, |(_, fraction)| fraction.len())
}

fn rounded(float: f64, places: usize) -> f64 {
    format!("{float:.places$}").parse().unwrap_or(float)
}

fn round(a: Args<'_>) -> Result<Value> {
    let scale = 10_f64.powf(a.float(1)?);
    let scaled = float(a.at(0)) * scale;
    let threshold = if a.has(2) { a.float(2)? } else { 0.5 };
    ok(if scaled.fract() >= threshold { scaled.ceil() } else { scaled.floor() } / scale)
}

/// From `start` up to but without `stop`. Empty if `step` leads away.
fn steps(start: i64, stop: i64, step: i64) -> impl Iterator<Item = i64> {
    let count = if stop.cmp(&start) == step.cmp(&0) {
        stop.abs_diff(start).div_ceil(step.unsigned_abs().max(1))
    } else {
        0
    };
    (0..count).map(move |index| start.wrapping_add(step.wrapping_mul(index.cast_signed())))
}

/// Like the `seq` command: last, or first and last, or first, step and last.
fn sequence(cx: &mut Context<'_>, a: Args<'_>) -> Result<Value> {
    let first = if a.has(1) { a.int(0)? } else { 1 };
    let last = a.int(a.0.len() - 1)?;
    let direction = if last < first { -1 } else { 1 };
    let step = if a.has(2) { a.int(1)? } else { direction };
    ok(cx.list(steps(first, last.saturating_add(direction), step))?.to_string().trim_matches(['[', ']']))
}
