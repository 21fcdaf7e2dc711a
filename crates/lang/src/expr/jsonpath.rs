//! `jsonpath()`, in the dialect of the library that Argo uses, which predates RFC 9535.
//!
//! A path of plain keys gives the bare value, and fails if there is none. A step that selects
//! several values gives a list, with the rest of the path applied to each, so two such steps give
//! a list of lists.

use super::ast::Node;
use super::context::Context;
use super::eval::{Evaluator, Pointers};
use super::function::{Args, Function, accessor};
use super::value::{Value, position};
use super::{ExprError, Result, builtins, fail, operators, parser};
use crate::gofmt::excerpt;

/// The walk recurses once for each step.
const MAX_STEPS: usize = 64;

/// `.length`, which gives way to a key of that name.
pub(super) static LENGTH: Function = accessor("length", 0..=0, |_, a| match a.at(0) {
    Value::Map(map) if map.contains_key("length") => a.at(0).member(&"length".into()),
    _ => builtins::length(a),
});

enum Step {
    Key(Value),
    Length,
    /// `[(@.length-1)]`
    Computed(Node),
    /// `..`
    Descend,
    Wildcard,
    Union(Vec<Value>),
    Slice {
        from: Option<i64>,
        to: Option<i64>,
        stride: i64,
    },
    Filter(Node),
}

pub(super) fn query(cx: &mut Context<'_>, arguments: Args<'_>) -> Result<Value> {
    let path = arguments.text(0).and(arguments.text(1))?;
    let steps = parse(path).or_else(|reason| fail(format!("invalid path {:?}: {reason}", excerpt(path))))?;
    let from_json = builtins::find("fromJSON").expect("it is built in");
    let root = from_json.apply(cx, &arguments.all[..1]).and_then(|root| cx.keep(root))?;
    let mut walker = Walker(Evaluator::new(cx));
    walker.0.locals.push(root.clone());
    walker.walk(root, &steps)?.map_or_else(|| fail(format!("nothing is at {}", excerpt(path))), Ok)
}

fn parse(path: &str) -> Result<Vec<Step>, String> {
    let mut rest = path.trim().strip_prefix(['$', '@']).ok_or("it must start with $")?;
    let mut steps = Vec::new();
    while !rest.is_empty() {
        if rest.starts_with("..") {
            steps.push(Step::Descend);
            rest = &rest[1..];
        }
        let dotted = rest.strip_prefix('.');
        if let Some(inside) = dotted.unwrap_or(rest).strip_prefix('[') {
            let (selector, after) = split_outside(inside, ']').ok_or("a bracket is not closed")?;
            steps.push(bracketed(selector.trim())?);
            rest = after;
        } else {
            let dotted = dotted.ok_or("expected . or [")?;
            let (name, after) = dotted.split_at(dotted.find(['.', '[']).unwrap_or(dotted.len()));
            steps.push(match name {
                "" => return Err("a key is empty".to_owned()),
                "*" => Step::Wildcard,
                "length" => Step::Length,
                _ => Step::Key(name.into()),
            });
            rest = after;
        }
        if steps.len() > MAX_STEPS {
            return Err(format!("it has more than {MAX_STEPS} steps"));
        }
    }
    Ok(steps)
}

/// Splits at the first `delimiter` that is in neither quotes nor brackets.
fn split_outside(text: &str, delimiter: char) -> Option<(&str, &str)> {
    let (mut depth, mut quote) = (0_usize, None);
    let mut chars = text.char_indices();
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (Some(_), '\\') => _ = chars.next(),
            (Some(open), _) if c == open => quote = None,
            (Some(_), _) => {}
            (None, _) if c == delimiter && depth == 0 => return Some((&text[..at], &text[at + 1..])),
            (None, '"' | '\'') => quote = Some(c),
            (None, '[' | '(') => depth += 1,
            (None, ']' | ')') => depth = depth.saturating_sub(1),
            (None, _) => {}
        }
    }
    None
}

fn bracketed(selector: &str) -> Result<Step, String> {
    let script = |source| parser::parse_filter(source).map_err(|error| error.to_string());
    match selector.chars().next() {
        _ if selector == "*" => Ok(Step::Wildcard),
        Some('?') => script(&selector[1..]).map(Step::Filter),
        Some('(') => script(selector).map(Step::Computed),
        _ if split_outside(selector, ':').is_some() => {
            slice(selector).ok_or_else(|| "expected [from:to:step]".to_owned())
        }
        _ => {
            let mut keys = Vec::new();
            let mut rest = selector;
            while let Some((first, after)) = split_outside(rest, ',') {
                keys.push(key(first.trim())?);
                rest = after;
            }
            let last = key(rest.trim())?;
            Ok(if keys.is_empty() { Step::Key(last) } else { Step::Union([keys, vec![last]].concat()) })
        }
    }
}

fn key(text: &str) -> Result<Value, String> {
    let unquoted = ['\'', '"'].into_iter().find_map(|quote| {
        Some(
            text.strip_prefix(quote)?.strip_suffix(quote)?.replace(&format!("\\{quote}"), &quote.to_string()),
        )
    });
    let key = unquoted.map(Value::from).or_else(|| text.parse::<i64>().ok().map(Value::from));
    key.ok_or_else(|| "expected an index or a quoted key".to_owned())
}

fn slice(selector: &str) -> Option<Step> {
    let mut bounds = selector.splitn(3, ':').map(str::trim);
    let mut next = || bounds.next().filter(|bound| !bound.is_empty()).map(str::parse).transpose().ok();
    let (from, to, stride) = (next()?, next()?, next()?.unwrap_or(1));
    (stride != 0).then_some(Step::Slice { from, to, stride })
}

struct Walker<'c, 's>(Evaluator<'c, 's>);

impl Walker<'_, '_> {
    /// `None` if the path leads nowhere.
    fn walk(&mut self, value: Value, steps: &[Step]) -> Result<Option<Value>> {
        self.0.cx.step()?;
        let Some((step, rest)) = steps.split_first() else { return Ok(Some(value)) };
        let next = match step {
            Step::Key(key) => child(&value, key),
            Step::Length => unless_failed(LENGTH.call(self.0.cx, &[value]))?,
            Step::Computed(script) => self.script(script, &value)?.and_then(|key| child(&value, &key)),
            Step::Descend => return self.descend(value, rest).map(Some),
            _ if value.depth() == 0 => None,
            Step::Wildcard => return self.each(children(&value), rest).map(Some),
            // Numbers pick from a list, and names from a map.
            Step::Slice { .. } if matches!(value, Value::Map(_)) => None,
            Step::Union(keys)
                if keys.iter().any(|key| key.as_text().is_some() != matches!(value, Value::Map(_))) =>
            {
                None
            }
            Step::Union(keys) => {
                return self.several(keys.iter().filter_map(|key| child(&value, key)).collect(), rest);
            }
            Step::Slice { from, to, stride } => {
                return self.several(stride_over(children(&value), *from, *to, *stride), rest);
            }
            Step::Filter(test) => return self.filter(&value, test).and_then(|kept| self.several(kept, rest)),
        };
        next.map_or(Ok(None), |next| self.walk(next, rest))
    }

    /// An index that follows a union, slice or filter picks from the selection itself.
    fn several(&mut self, selected: Vec<Value>, rest: &[Step]) -> Result<Option<Value>> {
        match rest.first() {
            Some(Step::Key(Value::Int(_))) => self.walk(selected.into(), rest),
            _ => self.each(selected, rest).map(Some),
        }
    }

    fn each(&mut self, selected: Vec<Value>, rest: &[Step]) -> Result<Value> {
        let mut found = Vec::new();
        for value in selected {
            found.extend(self.walk(value, rest)?.filter(|result| rest.is_empty() || !result.is_nil()));
        }
        self.0.cx.keep(found.into())
    }

    /// Applies `rest` at every level, and splices in the lists that it gives.
    fn descend(&mut self, value: Value, rest: &[Step]) -> Result<Value> {
        let mut found = Vec::new();
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            pending.extend(children(&value).into_iter().rev());
            match self.walk(value, rest)?.map(|result| self.0.cx.keep(result)).transpose()? {
                Some(Value::List(list)) => found.extend(list.iter().cloned()),
                Some(Value::Nil) | None => {}
                Some(other) => found.push(other),
            }
        }
        Ok(found.into())
    }

    fn filter(&mut self, value: &Value, test: &Node) -> Result<Vec<Value>> {
        let mut kept = Vec::new();
        for item in children(value) {
            match self.script(test, &item)? {
                None | Some(Value::Nil | Value::Bool(false)) => {}
                Some(Value::Text(text)) if text.is_empty() => {}
                Some(_) => kept.push(item),
            }
        }
        Ok(kept)
    }

    fn script(&mut self, script: &Node, current: &Value) -> Result<Option<Value>> {
        unless_failed(self.0.eval_with(Pointers { element: current.clone(), ..Pointers::default() }, script))
    }
}

/// A value of the wrong shape does not match. Running out of budget is still an error.
fn unless_failed(result: Result<Value>) -> Result<Option<Value>> {
    match result {
        Err(ExprError::Eval(_)) => Ok(None),
        other => other.map(Some),
    }
}

fn child(value: &Value, key: &Value) -> Option<Value> {
    match value {
        Value::Map(map) => map.get(key.as_text()?).cloned(),
        Value::List(list) => position(key.as_index()?, list.len()).map(|index| list[index].clone()),
        _ => None,
    }
}

fn children(value: &Value) -> Vec<Value> {
    match value {
        Value::Map(map) => map.values().cloned().collect(),
        Value::List(list) => list.to_vec(),
        _ => Vec::new(),
    }
}

/// A negative stride walks the same range backwards.
fn stride_over(mut items: Vec<Value>, from: Option<i64>, to: Option<i64>, stride: i64) -> Vec<Value> {
    let range = operators::clamped(from.unwrap_or(0), to.unwrap_or(i64::MAX), items.len());
    let items = &mut items[range];
    if stride < 0 {
        items.reverse();
    }
    items.iter().step_by(stride.unsigned_abs() as usize).cloned().collect()
}
