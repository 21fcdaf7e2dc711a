//! The items of a loop: reading them from `withItems`, `withParam` and `withSequence`, and slicing them.
//!
//! An item is held as the JSON text that it came as. Parsing it would turn `3.10` into `3.1`, round
//! long integers and sort keys, and Argo does none of that.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::Value;
use serde_json::value::RawValue;
use tiphys_lang::plan::Loop;
use tiphys_lang::{MAX_ITEMS, gofmt};
use tiphys_model::Items;

use super::vars::Vars;
use crate::names::fnv64;

/// What tags and node names show of one item.
#[derive(Debug, PartialEq)]
pub(super) struct Item {
    text: String,
    members: BTreeMap<String, String>,
    label: String,
}

impl Item {
    /// Follows Argo's `processItem`. `json` is one valid JSON value.
    fn read(json: &str) -> Self {
        let mut members = BTreeMap::new();
        let (text, label) = match json.as_bytes().first() {
            Some(b'{') => {
                let raw: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
                let entries = raw.iter().map(|(key, value)| {
                    format!("{}:{}", gofmt::to_json(&key.as_str().into()), gofmt::compact(value.get()))
                });
                let text = format!("{{{}}}", entries.collect::<Vec<_>>().join(","));
                members = raw.into_iter().map(|(key, value)| (key, unquoted(value.get()))).collect();
                let mut pairs: Vec<_> = members.iter().map(|(key, value)| format!("{key}:{value}")).collect();
                pairs.sort();
                (text, pairs.join(","))
            }
            // Go reads `null` as a list.
            Some(b'[' | b'n') => {
                let raw: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
                let words: Vec<_> = raw.into_iter().map(|value| unquoted(value.get())).collect();
                (gofmt::compact(json), format!("[{}]", words.join(" ")))
            }
            _ => (serde_json::from_str(json).unwrap_or_else(|_| unquoted(json)), unquoted(json)),
        };
        Self { text, members, label }
    }

    /// `{{item}}`
    pub fn text(&self) -> &str {
        &self.text
    }

    /// `{{item.KEY}}`
    pub fn member(&self, key: &str) -> Option<&str> {
        self.members.get(key).map(String::as_str)
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.members.keys()
    }

    /// What follows a loop's name in the name of the item's node: `(3:text)`.
    pub fn suffix(&self, index: u32) -> String {
        format!("({index}:{})", self.label.replace(['(', ')'], ""))
    }
}

/// Compact JSON, less the quotes around a string. Its escapes stay, and manifests rely on that when
/// they put a member inside quotes of their own.
fn unquoted(json: &str) -> String {
    let json = gofmt::compact(json);
    gofmt::unescape_html(json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(&json))
}

/// The items, and how many there are.
pub(super) fn expand(source: &Loop, vars: &Vars) -> Result<(Items, u32), String> {
    let (items, len) = match source {
        Loop::Items(values) => {
            let values = vars.render_json("withItems", values.clone().into())?;
            list(values.as_array().into_iter().flatten().map(gofmt::to_json).collect())
        }
        Loop::Param(text) => {
            let text = vars.render(text)?;
            let values: Option<Vec<&RawValue>> = serde_json::from_str(&text).map_err(|error| {
                let start = &text[..text.floor_char_boundary(200)];
                format!("withParam value could not be parsed as a JSON list: {}: {error}", start.trim())
            })?;
            list(values.into_iter().flatten().map(|value| value.get().to_owned()).collect())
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

fn list(texts: Vec<String>) -> (Items, u128) {
    let len = texts.len() as u128;
    (Items::Texts { first: 0, texts }, len)
}

/// `None` for a single step, which has no `item`.
pub(super) fn get(items: &Items, index: u32) -> Option<Item> {
    json_at(items, index).map(|json| Item::read(&json))
}

fn json_at(items: &Items, index: u32) -> Option<String> {
    match items {
        Items::Texts { first, texts } => texts.get(index.checked_sub(*first)? as usize).cloned(),
        Items::List { first, values } => values.get(index.checked_sub(*first)? as usize).map(gofmt::to_json),
        Items::Sequence { start, step, format } => {
            let number = start.saturating_add(i64::from(index) * step);
            let format = format.as_deref().filter(|format| !format.is_empty());
            let text = format.map_or_else(|| number.to_string(), |format| gofmt::sprintf_int(format, number));
            Some(Value::from(text).to_string())
        }
        Items::Single => None,
    }
}

pub(super) fn digest(items: &Items) -> u64 {
    fnv64(serde_json::to_vec(items).unwrap_or_default().into_iter())
}

/// Whether these are the items that gave `stored`, which may be the digest of an [`Items::List`].
pub(super) fn has_digest(items: &Items, stored: u64) -> bool {
    let parsed = || {
        let Items::Texts { first, texts } = items else { return None };
        let values = texts.iter().map(|text| serde_json::from_str(text).ok()).collect::<Option<_>>()?;
        Some(Items::List { first: *first, values })
    };
    digest(items) == stored || parsed().is_some_and(|items| digest(&items) == stored)
}

pub(super) fn slice(items: &Items, range: &Range<u32>) -> Items {
    match items {
        Items::Texts { .. } | Items::List { .. } => Items::Texts {
            first: range.start,
            texts: range.clone().filter_map(|index| json_at(items, index)).collect(),
        },
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_read_and_are_named_as_in_argo() {
        for (json, text, suffix) in [
            (r#""a (b) \"c\" <d>""#, r#"a (b) "c" <d>"#, r#"(0:a b \"c\" <d>)"#),
            (r#""\u00e9\u0026""#, "é&", r"(0:\u00e9&)"),
            ("3.10", "3.10", "(0:3.10)"),
            ("123456789012345678901234", "123456789012345678901234", "(0:123456789012345678901234)"),
            ("null", "null", "(0:[])"),
            (r#"["x&", 1.0, true]"#, r#"["x\u0026",1.0,true]"#, "(0:[x& 1.0 true])"),
            (
                r#"{"b": {"z": 1, "a": 2}, "a": "x"}"#,
                r#"{"a":"x","b":{"z":1,"a":2}}"#,
                r#"(0:a:x,b:{"z":1,"a":2})"#,
            ),
        ] {
            let item = Item::read(json);
            assert_eq!((item.text(), item.suffix(0).as_str()), (text, suffix));
        }
        assert_eq!(Item::read(r#"{"a": "x<\n\"y\""}"#).member("a"), Some(r#"x<\n\"y\""#));
    }

    #[test]
    fn a_list_of_parsed_values_still_reads_and_keeps_its_digest() {
        let stored: Items = serde_json::from_str(r#"{"List":{"first":0,"values":["a",{"n":1}]}}"#).unwrap();
        assert_eq!(get(&slice(&stored, &(1..2)), 1).unwrap().member("n"), Some("1"));
        assert!(has_digest(&list(vec![r#""a""#.into(), r#"{"n": 1}"#.into()]).0, digest(&stored)));
        assert!(!has_digest(&list(vec![r#""a""#.into(), r#"{"n": 2}"#.into()]).0, digest(&stored)));
    }
}
