//! The items of a loop: reading them from `withItems`, `withParam` and `withSequence`, and slicing them.

use std::ops::Range;

use serde_json::Value;
use tiphys_lang::plan::Loop;
use tiphys_lang::tags::{self, Unresolved};
use tiphys_lang::{MAX_ITEMS, gofmt};
use tiphys_model::Items;

use super::vars::Vars;

/// The items, and how many there are.
pub(super) fn expand(source: &Loop, vars: &Vars) -> Result<(Items, u32), String> {
    let (items, len) = match source {
        Loop::Items(values) => {
            let mut values = values.clone();
            for value in &mut values {
                tags::render_json(value, vars, Unresolved::Fail).map_err(|error| error.to_string())?;
            }
            list(values)
        }
        Loop::Param(text) => {
            let text = vars.render(text)?;
            let values: Option<_> = serde_json::from_str(&text).map_err(|error| {
                let start = &text[..text.floor_char_boundary(200)];
                format!("withParam value could not be parsed as a JSON list: {}: {error}", start.trim())
            })?;
            list(values.unwrap_or_default())
        }
        Loop::Sequence { count, start, end, format } => {
            let number =
                |field: &str, text: &Option<String>| vars.number(&format!("withSequence.{field}"), text);
            let start = number("start", start)?.unwrap_or(0);
            let span = match (number("end", end)?, number("count", count)?) {
                (Some(end), _) => Some(i128::from(end) - i128::from(start)),
                (None, Some(0)) => None,
                (None, Some(count)) => Some(i128::from(count) - 1),
                (None, None) => return Err("neither end nor count was specified in withSequence".into()),
            };
            let format = format.as_deref().map(|format| vars.render(format)).transpose()?;
            let step = if span.is_some_and(|span| span < 0) { -1 } else { 1 };
            (Items::Sequence { start, step, format }, span.map_or(0, |span| span.unsigned_abs() + 1))
        }
    };
    match u32::try_from(len) {
        Ok(len) if u64::from(len) <= MAX_ITEMS => Ok((items, len)),
        _ => Err(format!("a loop may have {MAX_ITEMS} items, and this one has {len}")),
    }
}

fn list(values: Vec<Value>) -> (Items, u128) {
    let len = values.len() as u128;
    (Items::List { first: 0, values }, len)
}

/// `None` for a single step, which has no `item`.
pub(super) fn get(items: &Items, index: u32) -> Option<Value> {
    match items {
        Items::List { first, values } => values.get(index.checked_sub(*first)? as usize).cloned(),
        Items::Sequence { start, step, format } => {
            let number = start.saturating_add(i64::from(index) * step);
            Some(
                format
                    .as_ref()
                    .map_or_else(|| number.to_string(), |format| gofmt::sprintf_int(format, number))
                    .into(),
            )
        }
        Items::Single => None,
    }
}

pub(super) fn digest(items: &Items) -> u64 {
    crate::names::fnv64(serde_json::to_vec(items).unwrap_or_default().into_iter())
}

pub(super) fn slice(items: &Items, range: &Range<u32>) -> Items {
    match items {
        Items::List { .. } => Items::List {
            first: range.start,
            values: range.clone().filter_map(|index| get(items, index)).collect(),
        },
        other => other.clone(),
    }
}
