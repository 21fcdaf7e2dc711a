//! expr's own functions, and the four that Argo adds. Those that take a predicate are in `loops`.

use std::cmp::Ordering;
use std::collections::HashSet;

use super::context::Context;
use super::function::{self, Args, Function, MANY, accessor, function, ok};
use super::value::{Fields, Value, position};
use super::{Result, fail, jsonpath, operators, strings, time};
use crate::gofmt::{JsonStyle, parse_float};

pub(super) fn find(name: &str) -> Option<&'static Function> {
    TABLES.iter().find_map(|table| function::find(table, name))
}

pub(super) const TABLES: [&[Function]; 5] = [CONVERSIONS, NUMBERS, TEXT, COLLECTIONS, time::FUNCTIONS];

const CONVERSIONS: &[Function] = &[
    accessor("type", 1..=1, |_, a| ok(a.at(0).kind())),
    function("int", 1..=1, |_, a| int(a)),
    function("asInt", 1..=1, |_, a| int(a)),
    function("float", 1..=1, |_, a| float(a)),
    function("asFloat", 1..=1, |_, a| float(a)),
    function("string", 1..=1, |_, a| ok(a.at(0).to_string())),
    function("toJSON", 1..=1, |cx, a| strings::to_json(cx, a.at(0), JsonStyle::Indented)),
    function("toJson", 1..=1, |cx, a| strings::to_json(cx, a.at(0), JsonStyle::Compact)),
    function("fromJSON", 1..=1, |cx, a| strings::from_json(cx, a.text(0)?)),
    function("jsonpath", 2..=2, jsonpath::query),
    function("toBase64", 1..=1, |_, a| ok(strings::to_base64(a.text(0)?))),
    function("fromBase64", 1..=1, |_, a| match strings::decode_base64(a.text(0)?) {
        Some(bytes) => ok(strings::from_bytes(&bytes)),
        None => fail("the text is not valid base64"),
    }),
];

const NUMBERS: &[Function] = &[
    function("abs", 1..=1, |_, a| {
        a.at(0).as_int().map_or_else(|| ok(a.float(0)?.abs()), |int| ok(int.wrapping_abs()))
    }),
    function("ceil", 1..=1, |_, a| ok(a.float(0)?.ceil())),
    function("floor", 1..=1, |_, a| ok(a.float(0)?.floor())),
    function("round", 1..=1, |_, a| ok(a.float(0)?.round())),
    function("max", 1..=MANY, |_, a| extreme(a, Ordering::Greater)),
    function("min", 1..=MANY, |_, a| extreme(a, Ordering::Less)),
    function("mean", 1..=MANY, |_, a| {
        floats(a).and_then(|all| ok(all.iter().fold(0.0, |sum, term| sum + term) / all.len().max(1) as f64))
    }),
    function("median", 1..=MANY, |_, a| median(a)),
    function("bitand", 2..=2, |_, a| ok(a.int(0)? & a.int(1)?)),
    function("bitor", 2..=2, |_, a| ok(a.int(0)? | a.int(1)?)),
    function("bitxor", 2..=2, |_, a| ok(a.int(0)? ^ a.int(1)?)),
    function("bitnand", 2..=2, |_, a| ok(a.int(0)? & !a.int(1)?)),
    function("bitnot", 1..=1, |_, a| ok(!a.int(0)?)),
    function("bitshl", 2..=2, |_, a| ok(a.int(0)?.unbounded_shl(shift(a)?))),
    function("bitshr", 2..=2, |_, a| ok(a.int(0)?.unbounded_shr(shift(a)?))),
    function("bitushr", 2..=2, |_, a| ok(a.int(0)?.cast_unsigned().unbounded_shr(shift(a)?).cast_signed())),
];

const TEXT: &[Function] = &[
    function("trim", 1..=2, |_, a| {
        ok(if a.has(1) { strings::trim(a.text(0)?, a.text(1)?) } else { a.text(0)?.trim() })
    }),
    function("trimPrefix", 1..=2, |_, a| ok(strings::strip_prefix(a.text(0)?, a.text_or(1, " ")?))),
    function("trimSuffix", 1..=2, |_, a| ok(strings::strip_suffix(a.text(0)?, a.text_or(1, " ")?))),
    function("upper", 1..=1, |_, a| ok(a.text(0)?.chars().map(strings::upper).collect::<String>())),
    function("lower", 1..=1, |_, a| ok(a.text(0)?.chars().map(strings::lower).collect::<String>())),
    function("split", 2..=3, |cx, a| split(cx, a, false)),
    function("splitAfter", 2..=3, |cx, a| split(cx, a, true)),
    function("replace", 3..=4, |cx, a| {
        ok(strings::replace(cx, a.text(0)?, a.text(1)?, a.text(2)?, a.limit(3)?)?)
    }),
    function("repeat", 2..=2, |cx, a| ok(strings::repeat(cx, a.text(0)?, a.count(1)?)?)),
    function("join", 1..=2, |cx, a| {
        strings::join(cx, &Args::of(a.list(0)?).each(Args::text)?, a.text_or(1, "")?)
    }),
    function("indexOf", 2..=2, |_, a| ok(a.text(0)?.find(a.text(1)?).map_or(-1, |at| at as i64))),
    function("lastIndexOf", 2..=2, |_, a| ok(a.text(0)?.rfind(a.text(1)?).map_or(-1, |at| at as i64))),
    function("hasPrefix", 2..=2, |_, a| ok(a.text(0)?.starts_with(a.text(1)?))),
    function("hasSuffix", 2..=2, |_, a| ok(a.text(0)?.ends_with(a.text(1)?))),
];

const COLLECTIONS: &[Function] = &[
    accessor("len", 1..=1, |_, a| length(a)),
    accessor("first", 1..=1, |_, a| ok(a.list(0).ok().and_then(<[_]>::first))),
    accessor("last", 1..=1, |_, a| ok(a.list(0).ok().and_then(<[_]>::last))),
    accessor("get", 2..=2, |_, a| get(a)),
    function("take", 2..=2, |_, a| Ok(a.list(0)?.iter().take(a.count(1)?).collect())),
    function("keys", 1..=1, |_, a| Ok(a.map(0)?.keys().cloned().map(Value::Text).collect())),
    function("values", 1..=1, |_, a| Ok(a.map(0)?.values().collect())),
    function("toPairs", 1..=1, |_, a| {
        Ok(a.map(0)?.iter().map(|(key, value)| vec![(**key).into(), value.clone()]).collect())
    }),
    function("fromPairs", 1..=1, |_, a| from_pairs(a)),
    function("reverse", 1..=1, |_, a| Ok(a.list(0)?.iter().rev().collect())),
    function("uniq", 1..=1, |_, a| unique(a.list(0)?, |_| "")),
    function("concat", 1..=MANY, |_, a| ok(Value::from(a.each(Args::list)?.concat()).null_if_empty())),
    function("flatten", 1..=1, |_, a| ok(flatten(a.list(0)?))),
    function("sort", 1..=2, |_, a| {
        operators::sort(
            a.list(0)?.iter().map(|item| (item.clone(), item.clone())).collect(),
            a.text_or(1, "asc")?,
        )
    }),
];

fn int(a: Args<'_>) -> Result<Value> {
    match a.at(0) {
        Value::Text(text) => text.parse::<i64>().map_or_else(|_| fail("the string is not an integer"), ok),
        Value::Duration(nanos) => ok(*nanos),
        _ => ok(a.int(0)?),
    }
}

fn float(a: Args<'_>) -> Result<Value> {
    match a.at(0) {
        Value::Text(text) => parse_float(text).map_or_else(|| fail("the string is not a number"), ok),
        _ => ok(a.float(0)?),
    }
}

fn split(cx: &Context<'_>, a: Args<'_>, keep: bool) -> Result<Value> {
    let parts = cx.list(strings::split(a.text(0)?, a.text(1)?, a.limit(2)?, keep))?;
    Ok(if a.limit(2)? == 0 { parts.null_if_empty() } else { parts })
}

fn shift(a: Args<'_>) -> Result<u32> {
    Ok(a.count(1)?.min(64) as u32)
}

fn flatten(items: &[Value]) -> Vec<Value> {
    let mut flat = Vec::new();
    let mut pending: Vec<_> = items.iter().rev().collect();
    while let Some(item) = pending.pop() {
        match item {
            Value::List(inner) => pending.extend(inner.iter().rev()),
            _ => flat.push(item.clone()),
        }
    }
    flat
}

fn floats(a: Args<'_>) -> Result<Vec<f64>> {
    Args::of(&flatten(a.all)).each(Args::float)
}

fn extreme(a: Args<'_>, wanted: Ordering) -> Result<Value> {
    floats(a)?;
    ok(flatten(a.all)
        .into_iter()
        .reduce(|best, next| if operators::compare(&next, &best) == Some(wanted) { next } else { best }))
}

fn median(a: Args<'_>) -> Result<Value> {
    let mut all = floats(a)?;
    all.sort_by(f64::total_cmp);
    ok(if all.is_empty() { 0.0 } else { all[(all.len() - 1) / 2].midpoint(all[all.len() / 2]) })
}

pub(super) fn length(a: Args<'_>) -> Result<Value> {
    match a.at(0) {
        Value::Text(text) => ok(text.chars().count()),
        Value::List(list) => ok(list.len()),
        Value::Map(map) => ok(map.len()),
        _ => a.wrong(0, "a string, an array or a map"),
    }
}

fn get(a: Args<'_>) -> Result<Value> {
    match a.at(0) {
        Value::List(list) => ok(position(a.int(1)?, list.len()).map(|index| &list[index])),
        map @ Value::Map(_) => map.member(a.at(1)),
        _ => Ok(Value::Nil),
    }
}

fn from_pairs(a: Args<'_>) -> Result<Value> {
    let pairs = Args::of(a.list(0)?).each(|pairs, index| match pairs.list(index)? {
        [key, value] => Ok((key.to_key(), value.clone())),
        _ => fail("a pair needs two items"),
    });
    ok(Fields::from_iter(pairs?))
}

/// Equal items are both kept if `class` tells them apart.
pub(super) fn unique(items: &[Value], class: fn(&Value) -> &'static str) -> Result<Value> {
    let mut seen = HashSet::new();
    let mut kept = Vec::new();
    for item in items {
        if seen.insert((class(item), item.to_json()?)) {
            kept.push(item.clone());
        }
    }
    ok(kept)
}
