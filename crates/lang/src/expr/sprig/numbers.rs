//! sprig's arithmetic. It takes strings as numbers, and whatever it cannot read as zero.

use super::decimal::Decimal;
use super::function;
use crate::expr::context::Context;
use crate::expr::function::{Args, Function, MANY, ok};
use crate::expr::value::Value;
use crate::expr::{Result, fail};
use crate::gofmt::{parse_float, parse_int};

pub(super) const FUNCTIONS: &[Function] = &[
    function("int", 1..=1, |_, a| ok(int(a.at(0)))),
    function("int64", 1..=1, |_, a| ok(Value::Int64(int(a.at(0))))),
    function("float64", 1..=1, |_, a| ok(float(a.at(0)))),
    function("atoi", 1..=1, |_, a| ok(a.text(0)?.parse().unwrap_or(0_i64))),
    function("toDecimal", 1..=1, |_, a| {
        ok(Value::Int64(i64::from_str_radix(&a.at(0).to_string(), 8).unwrap_or(0)))
    }),
    function("add1", 1..=1, |_, a| ok(Value::Int64(int(a.at(0)).wrapping_add(1)))),
    function("add", 0..=MANY, |_, a| ints(a, i64::wrapping_add)),
    function("sub", 2..=2, |_, a| ints(a, i64::wrapping_sub)),
    function("mul", 1..=MANY, |_, a| ints(a, i64::wrapping_mul)),
    function("div", 2..=2, |_, a| divide(a, i64::wrapping_div)),
    function("mod", 2..=2, |_, a| divide(a, i64::wrapping_rem)),
    function("max", 1..=MANY, |_, a| ints(a, i64::max)),
    function("min", 1..=MANY, |_, a| ints(a, i64::min)),
    function("add1f", 1..=1, |cx, a| decimals(cx, &[a.at(0).clone(), Value::Int(1)], Decimal::plus)),
    function("addf", 0..=MANY, |cx, a| decimals(cx, a.all, Decimal::plus)),
    function("subf", 1..=MANY, |cx, a| decimals(cx, a.all, Decimal::minus)),
    function("mulf", 1..=MANY, |cx, a| decimals(cx, a.all, Decimal::times)),
    function("divf", 1..=MANY, |cx, a| decimals(cx, a.all, Decimal::over)),
    function("maxf", 1..=MANY, |_, a| floats(a, f64::max)),
    function("minf", 1..=MANY, |_, a| floats(a, f64::min)),
    function("ceil", 1..=1, |_, a| ok(float(a.at(0)).ceil())),
    function("floor", 1..=1, |_, a| ok(float(a.at(0)).floor())),
    function("round", 2..=3, |_, a| round(a)),
    function("until", 1..=1, |cx, a| a.int(0).and_then(|stop| cx.list(steps(0, stop, stop.signum())))),
    function("untilStep", 3..=3, |cx, a| cx.list(steps(a.int(0)?, a.int(1)?, a.int(2)?))),
    function("seq", 0..=MANY, |cx, a| if (1..=3).contains(&a.all.len()) { sequence(cx, a) } else { ok("") }),
];

pub(super) fn int(value: &Value) -> i64 {
    let Value::Text(text) = value else {
        return value.as_index().unwrap_or((*value == Value::Bool(true)).into());
    };
    let whole =
        text.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|byte| byte.is_ascii_digit()));
    let whole = whole.map_or(&**text, |(whole, _)| whole);
    let (sign, digits) =
        whole.strip_prefix('-').map_or((1, whole.strip_prefix('+').unwrap_or(whole)), |rest| (-1, rest));
    if !digits.starts_with(char::is_numeric) {
        return 0;
    }
    // A leading zero means octal here, so "08" is no number at all.
    let octal = digits.strip_prefix('0').is_some_and(|rest| rest.starts_with(char::is_numeric));
    let size = if octal { i64::from_str_radix(digits, 8).ok() } else { parse_int(digits) };
    size.map_or(0, |size| size.wrapping_mul(sign))
}

fn float(value: &Value) -> f64 {
    match value {
        Value::Text(text) => parse_float(text).unwrap_or(0.0),
        _ => value.as_float().unwrap_or((*value == Value::Bool(true)).into()),
    }
}

fn ints(a: Args<'_>, combine: fn(i64, i64) -> i64) -> Result<Value> {
    ok(Value::Int64(a.all.iter().map(int).reduce(combine).unwrap_or(0)))
}

fn divide(a: Args<'_>, combine: fn(i64, i64) -> i64) -> Result<Value> {
    if int(a.at(1)) == 0 { fail("division by zero") } else { ints(a, combine) }
}

fn floats(a: Args<'_>, combine: fn(f64, f64) -> f64) -> Result<Value> {
    ok(a.all.iter().map(float).reduce(combine).unwrap_or(0.0))
}

fn decimals(
    cx: &mut Context<'_>,
    values: &[Value],
    combine: fn(Decimal, Decimal) -> Option<Decimal>,
) -> Result<Value> {
    let read = |value| Decimal::new(float(value)).map_or_else(|| fail("a number is not finite"), Ok);
    let Some((first, rest)) = values.split_first() else { return ok(0.0) };
    let mut result = read(first)?;
    for value in rest {
        cx.steps(result.size())?;
        result = combine(result, read(value)?).map_or_else(|| fail("division by zero"), Ok)?;
    }
    ok(result.to_float())
}

fn round(a: Args<'_>) -> Result<Value> {
    let scale = 10_f64.powf(a.int(1)? as f64);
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
    let last = a.int(a.all.len() - 1)?;
    let direction = if last < first { -1 } else { 1 };
    let step = if a.has(2) { a.int(1)? } else { direction };
    ok(cx.list(steps(first, last.saturating_add(direction), step))?.to_string().trim_matches(['[', ']']))
}
