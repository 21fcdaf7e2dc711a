//! sprig's lists, dictionaries and defaults. Where Go changes a map in place, `eval` rebinds its name.

use std::collections::HashSet;

use super::{accessor, function};
use crate::expr::context::Context;
use crate::expr::function::{Args, Function, MANY, ok};
use crate::expr::value::{Fields, Value};
use crate::expr::{Result, builtins, fail};
use crate::gofmt::excerpt;

pub(super) const FUNCTIONS: &[Function] = &[
    function("default", 1..=MANY, |_, a| ok(a.at(usize::from(!is_empty(a.at(1)))))),
    accessor("empty", 1..=1, |_, a| ok(is_empty(a.at(0)))),
    function("coalesce", 0..=MANY, |_, a| ok(a.all.iter().find(|value| !is_empty(value)))),
    function("all", 0..=MANY, |_, a| ok(!a.all.iter().any(is_empty))),
    function("any", 0..=MANY, |_, a| ok(!a.all.iter().all(is_empty))),
    function("ternary", 3..=3, |_, a| ok(a.at(usize::from(a.at(2).is_nil() || !a.at(2).condition()?)))),
    function("fail", 1..=1, |_, a| fail(excerpt(a.text(0)?))),
    function("deepCopy", 1..=1, |_, a| ok(a.at(0))),
    function("deepEqual", 2..=2, |_, a| ok(a.at(0).is_identical(a.at(1)))),
    function("kindOf", 1..=1, |_, a| ok(kind(a.at(0)))),
    function("kindIs", 2..=2, |_, a| ok(a.text(0)? == kind(a.at(1)))),
    function("typeOf", 1..=1, |_, a| ok(go_type(a.at(0)))),
    function("typeIs", 2..=2, |_, a| ok(a.text(0)? == go_type(a.at(1)))),
    function("typeIsLike", 2..=2, |_, a| {
        let name = go_type(a.at(1));
        ok([name, name.trim_start_matches('*')].contains(&a.text(0)?))
    }),
    function("list", 0..=MANY, |_, a| ok(a.all)),
    accessor("first", 1..=1, |_, a| ok(a.list(0)?.first())),
    accessor("last", 1..=1, |_, a| ok(a.list(0)?.last())),
    function("rest", 1..=1, |_, a| {
        ok(a.list(0)?.split_first().map_or_else(no_list, |(_, rest)| rest.into()))
    }),
    function("initial", 1..=1, |_, a| {
        ok(a.list(0)?.split_last().map_or_else(no_list, |(_, initial)| initial.into()))
    }),
    function("append", 2..=2, |_, a| ok([a.list(0)?, a.from(1)].concat())),
    function("prepend", 2..=2, |_, a| ok([a.from(1), a.list(0)?].concat())),
    function("concat", 0..=MANY, |_, a| ok(Value::from(a.each(Args::list)?.concat()).null_if_empty())),
    function("reverse", 1..=1, |_, a| Ok(a.list(0)?.iter().rev().collect())),
    function("uniq", 1..=1, |_, a| builtins::unique(a.list(0)?, go_type)),
    function("compact", 1..=1, |_, a| Ok(a.list(0)?.iter().filter(|item| !is_empty(item)).collect())),
    function("without", 1..=MANY, |cx, a| {
        cx.spend(a.at(0).bytes().saturating_mul(a.from(1).len()))?;
        Ok(a.list(0)?.iter().filter(|item| !has(a.from(1), item)).collect())
    }),
    function("has", 2..=2, |_, a| ok(!a.at(1).is_nil() && has(a.list(1)?, a.at(0)))),
    function("slice", 1..=3, |_, a| slice(a)),
    function("chunk", 2..=2, |_, a| match a.count(0)? {
        0 => fail("the size must be positive"),
        size => Ok(a.list(1)?.chunks(size).collect()),
    }),
    function("dict", 0..=MANY, |_, a| {
        ok(a.all
            .chunks(2)
            .map(|pair| (pair[0].to_key(), pair.get(1).map_or("".into(), Value::from)))
            .collect::<Fields>())
    }),
    accessor("get", 2..=2, |_, a| ok(a.map(0)?.get(a.text(1)?).map_or("".into(), Value::from))),
    accessor("hasKey", 2..=2, |_, a| ok(a.map(0)?.contains_key(a.text(1)?))),
    function("set", 3..=3, |_, a| {
        let mut fields = a.map(0)?.clone();
        fields.insert(a.text(1)?.into(), a.at(2).clone());
        ok(fields)
    }),
    function("unset", 2..=2, |_, a| select(a, false)),
    function("omit", 1..=MANY, |_, a| select(a, false)),
    function("pick", 1..=MANY, |_, a| select(a, true)),
    function("keys", 0..=MANY, |_, a| {
        Ok(a.each(Args::map)?.into_iter().flat_map(Fields::keys).map(|key| &**key).collect())
    }),
    function("values", 1..=1, |_, a| Ok(a.map(0)?.values().collect())),
    function("pluck", 1..=MANY, |_, a| {
        let key = a.text(0)?;
        Ok(Args::of(a.from(1)).each(Args::map)?.into_iter().filter_map(|map| map.get(key)).collect())
    }),
    function("dig", 3..=MANY, |_, a| dig(a)),
    function("merge", 1..=MANY, |cx, a| merge_all(cx, a, false)),
    function("mergeOverwrite", 1..=MANY, |cx, a| merge_all(cx, a, true)),
];

fn no_list() -> Value {
    Value::from(Vec::new()).null_if_empty()
}

fn has(items: &[Value], wanted: &Value) -> bool {
    items.iter().any(|item| item.is_identical(wanted))
}

/// Go's `%T`.
fn go_type(value: &Value) -> &'static str {
    match value {
        Value::Nil => "<nil>",
        Value::Int64(_) | Value::Float(_) => kind(value),
        Value::List(_) => "[]interface {}",
        Value::Map(_) => "map[string]interface {}",
        Value::Zone(_) => "*time.Location",
        Value::Version(_) => "*semver.Version",
        Value::Named(_, name) if name.ends_with("day") => "time.Weekday",
        Value::Named(..) => "time.Month",
        _ => value.kind(),
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Nil | Value::Bool(false) | Value::Duration(0) => true,
        Value::Text(text) => text.is_empty(),
        Value::List(list) => list.is_empty(),
        Value::Map(map) => map.is_empty(),
        _ => value.as_float() == Some(0.0),
    }
}

/// The names of Go's `reflect.Kind`.
fn kind(value: &Value) -> &'static str {
    match value {
        Value::Nil => "invalid",
        Value::Float(_) => "float64",
        Value::List(_) => "slice",
        Value::Time(_) => "struct",
        Value::Int64(_) | Value::Duration(_) => "int64",
        Value::Zone(_) | Value::Version(_) => "ptr",
        _ => value.kind(),
    }
}

fn slice(a: Args<'_>) -> Result<Value> {
    let list = a.list(0)?;
    if list.is_empty() {
        return Ok(Value::Nil);
    }
    let bound = |index| Args::of(&[super::numbers::int(a.at(index)).into()]).count(0);
    let from = if a.has(1) { bound(1)? } else { 0 };
    let to = if a.has(2) { bound(2)? } else { list.len() };
    list.get(from..to).map_or_else(
        || fail(format!("{from}:{to} is out of range for an array of length {}", list.len())),
        ok,
    )
}

/// The first argument, with only the keys that follow it or with all but those.
fn select(a: Args<'_>, listed: bool) -> Result<Value> {
    let keys: HashSet<_> = Args::of(a.from(1)).each(Args::text)?.into_iter().collect();
    let mut fields = a.map(0)?.clone();
    fields.retain(|key, _| keys.contains(&**key) == listed);
    ok(fields)
}

/// Keys, then a default, then the map.
fn dig(a: Args<'_>) -> Result<Value> {
    let default = a.all.len() - 2;
    let mut current = a.at(default + 1);
    for index in 0..default {
        match Args::of(std::slice::from_ref(current)).map(0)?.get(a.text(index)?) {
            Some(inner) => current = inner,
            None => return ok(a.at(default)),
        }
    }
    ok(current)
}

fn merge_all(cx: &mut Context<'_>, a: Args<'_>, overwrite: bool) -> Result<Value> {
    let mut maps = a.each(Args::map)?.into_iter().map(|map| Value::from(map.clone()));
    let first = maps.next().unwrap_or_default();
    maps.try_fold(first, |merged, next| cx.keep(merge(&merged, &next, overwrite)))
}

fn merge(old: &Value, new: &Value, overwrite: bool) -> Value {
    let (Value::Map(old), Value::Map(new)) = (old, new) else {
        return if overwrite || is_empty(old) { new } else { old }.clone();
    };
    let mut fields = Fields::clone(old);
    for (key, value) in new.iter().filter(|(_, value)| overwrite || !value.is_nil()) {
        fields.insert(
            key.clone(),
            old.get(key).map_or_else(|| value.clone(), |old| merge(old, value, overwrite)),
        );
    }
    fields.into()
}
