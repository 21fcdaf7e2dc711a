//! sprig's functions on strings, paths and regular expressions. The subject is mostly the last argument.

use super::function;
use crate::expr::context::Context;
use crate::expr::function::{Args, Function, MANY, ok};
use crate::expr::value::{Fields, Value};
use crate::expr::{ExprError, Result, fail, operators, strings};
use crate::gofmt::quote;

pub(super) const FUNCTIONS: &[Function] = &[
    function("hello", 0..=0, |_, _| ok("Hello!")),
    function("trim", 1..=1, |_, a| ok(a.text(0)?.trim())),
    function("trimAll", 2..=2, |_, a| ok(strings::trim(a.text(1)?, a.text(0)?))),
    function("trimPrefix", 2..=2, |_, a| ok(strings::strip_prefix(a.text(1)?, a.text(0)?))),
    function("trimSuffix", 2..=2, |_, a| ok(strings::strip_suffix(a.text(1)?, a.text(0)?))),
    function("nospace", 1..=1, |_, a| ok(a.text(0)?.replace(char::is_whitespace, ""))),
    function("upper", 1..=1, |_, a| ok(a.text(0)?.chars().map(strings::upper).collect::<String>())),
    function("lower", 1..=1, |_, a| ok(a.text(0)?.chars().map(strings::lower).collect::<String>())),
    function("repeat", 2..=2, |cx, a| ok(strings::repeat(cx, a.text(1)?, a.count(0)?)?)),
    function("substr", 3..=3, |_, a| {
        let (start, end, length) = (a.int(0)?, a.int(1)?, a.text(2)?.len() as i64);
        let end = if start >= 0 && !(0..=length).contains(&end) { length } else { end };
        if !(start.max(0)..=length).contains(&end) {
            return fail(format!("{start}:{end} is out of range for a string of length {length}"));
        }
        operators::slice(&a.text(2)?.into(), start.max(0), end)
    }),
    function("trunc", 2..=2, |_, a| match a.int(0)? {
        count @ ..0 => operators::slice(&a.text(1)?.into(), count, i64::MAX),
        count => operators::slice(&a.text(1)?.into(), 0, count),
    }),
    function("contains", 2..=2, |_, a| ok(a.text(1)?.contains(a.text(0)?))),
    function("hasPrefix", 2..=2, |_, a| ok(a.text(1)?.starts_with(a.text(0)?))),
    function("hasSuffix", 2..=2, |_, a| ok(a.text(1)?.ends_with(a.text(0)?))),
    function("replace", 3..=3, |cx, a| {
        ok(strings::replace(cx, a.text(2)?, a.text(0)?, a.text(1)?, usize::MAX)?)
    }),
    function("quote", 0..=MANY, |_, a| {
        ok(texts(a.all).iter().map(|text| quote(text)).collect::<Vec<_>>().join(" "))
    }),
    function("squote", 0..=MANY, |_, a| {
        ok(texts(a.all).iter().map(|text| format!("'{text}'")).collect::<Vec<_>>().join(" "))
    }),
    function("cat", 0..=MANY, |_, a| ok(texts(a.all).join(" "))),
    function("indent", 2..=2, |cx, a| ok(indent(cx, a)?)),
    function("nindent", 2..=2, |cx, a| ok(format!("\n{}", indent(cx, a)?))),
    function("plural", 3..=3, |_, a| ok(a.text(usize::from(a.int(2)? != 1))?)),
    function("toString", 1..=1, |_, a| ok(a.at(0).to_string())),
    function("toStrings", 1..=1, |_, a| Ok(texts(items(a, 0)).into_iter().collect())),
    function("join", 2..=2, |cx, a| strings::join(cx, &texts(items(a, 1)), a.text(0)?)),
    function("sortAlpha", 1..=1, |_, a| {
        let mut sorted = a.list(0).map_or_else(|_| vec![a.at(0).to_string()], texts);
        sorted.sort();
        Ok(sorted.into_iter().collect())
    }),
    function("splitList", 2..=2, |cx, a| cx.list(strings::split(a.text(1)?, a.text(0)?, usize::MAX, false))),
    function("split", 2..=2, |cx, a| numbered(cx, a.text(1)?, a.text(0)?, usize::MAX)),
    function("splitn", 3..=3, |cx, a| numbered(cx, a.text(2)?, a.text(0)?, a.limit(1)?)),
    function("base", 1..=1, |_, a| ok(base(a.text(0)?))),
    function("dir", 1..=1, |_, a| ok(clean(a.text(0)?.trim_end_matches(|c| c != '/')))),
    function("clean", 1..=1, |_, a| ok(clean(a.text(0)?))),
    function("ext", 1..=1, |_, a| ok(extension(a.text(0)?))),
    function("isAbs", 1..=1, |_, a| ok(a.text(0)?.starts_with('/'))),
    function("regexMatch", 2..=2, |cx, a| match cx.regex(a.text(0)?) {
        Err(ExprError::Eval(_)) => ok(false),
        regex => ok(regex?.is_match(a.text(1)?)),
    }),
    function("mustRegexMatch", 2..=2, |cx, a| ok(cx.regex(a.text(0)?)?.is_match(a.text(1)?))),
    function("regexFind", 2..=2, |cx, a| {
        ok(cx.regex(a.text(0)?)?.find(a.text(1)?).map_or("", |found| found.as_str()))
    }),
    function("regexFindAll", 3..=3, |cx, a| {
        let regex = cx.regex(a.text(0)?)?;
        cx.list(regex.find_iter(a.text(1)?).take(a.limit(2)?).map(|found| found.as_str()))
            .map(Value::null_if_empty)
    }),
    function("regexSplit", 3..=3, regex_split),
    function("regexReplaceAll", 3..=3, |cx, a| regex_replace(cx, a, a.text(2)?)),
    function("regexReplaceAllLiteral", 3..=3, |cx, a| regex_replace(cx, a, &a.text(2)?.replace('$', "$$"))),
    function("regexQuoteMeta", 1..=1, |_, a| {
        let escaped = a
            .text(0)?
            .chars()
            .flat_map(|c| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c]));
        ok(escaped.collect::<String>())
    }),
];

/// A list's items, or else the one value.
fn items(a: Args<'_>, index: usize) -> &[Value] {
    a.list(index).unwrap_or(std::slice::from_ref(a.at(index)))
}

fn texts(values: &[Value]) -> Vec<String> {
    values.iter().filter(|value| !value.is_nil()).map(Value::to_string).collect()
}

fn indent(cx: &Context<'_>, a: Args<'_>) -> Result<String> {
    let pad = strings::repeat(cx, " ", a.count(0)?)?;
    strings::replace(cx, a.text(1)?, "\n", &format!("\n{pad}"), usize::MAX).map(|rest| pad + &rest)
}

/// The parts under the keys `_0`, `_1` and so on.
fn numbered(cx: &Context<'_>, text: &str, separator: &str, limit: usize) -> Result<Value> {
    let parts = [cx.list(strings::split(text, separator, limit, false))?];
    let fields = Args::of(&parts)
        .list(0)?
        .iter()
        .enumerate()
        .map(|(index, part)| (format!("_{index}").into(), part.clone()));
    ok(fields.collect::<Fields>())
}

fn base(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(if path.is_empty() { "." } else { "/" })
}

fn extension(path: &str) -> &str {
    path.rfind(['.', '/']).map(|at| &path[at..]).filter(|end| end.starts_with('.')).unwrap_or("")
}

fn clean(path: &str) -> String {
    let rooted = path.starts_with('/');
    let mut kept = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if rooted || kept.last().is_some_and(|last| *last != "..") => _ = kept.pop(),
            _ => kept.push(part),
        }
    }
    match kept.join("/") {
        joined if rooted => format!("/{joined}"),
        joined if joined.is_empty() => ".".to_owned(),
        joined => joined,
    }
}

/// As in Go, an empty match at either end gives no empty part.
fn regex_split(cx: &mut Context<'_>, a: Args<'_>) -> Result<Value> {
    let (regex, text, limit) = (cx.regex(a.text(0)?)?, a.text(1)?, a.limit(2)?);
    let cuts =
        regex.find_iter(text).filter(|cut| cut.end() > 0 && cut.start() < text.len()).map(|cut| cut.range());
    let mut start = 0;
    let parts = cuts.take(limit.saturating_sub(1)).chain(std::iter::once(text.len()..text.len())).take(limit);
    cx.list(parts.map(|cut| &text[std::mem::replace(&mut start, cut.end)..cut.start]))
        .map(Value::null_if_empty)
}

fn regex_replace(cx: &mut Context<'_>, a: Args<'_>, replacement: &str) -> Result<Value> {
    let (regex, text) = (cx.regex(a.text(0)?)?, a.text(1)?);
    cx.afford(regex.find_iter(text).count(), replacement.len())?;
    cx.afford(replacement.matches('$').count(), text.len())?;
    ok(&*regex.replace_all(text, replacement))
}
