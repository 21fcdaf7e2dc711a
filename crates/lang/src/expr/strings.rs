//! Text operations that expr and sprig share. Each checks the budget before it multiplies its input.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig, STANDARD};

use super::context::Context;
use super::value::{VALUE_BYTES, Value};
use super::{Result, fail};
use crate::gofmt::{JsonStyle, to_json_in};

/// Go's `SplitN`, or `SplitAfterN` if `keep` is set. An empty separator splits into characters.
pub(super) fn split<'t>(
    text: &'t str,
    separator: &'t str,
    limit: usize,
    keep: bool,
) -> impl Iterator<Item = &'t str> {
    let mut rest = Some(text).filter(|text| !(text.is_empty() && separator.is_empty()));
    (0..limit).map_while(move |index| {
        let text = rest.take()?;
        let cut = match separator {
            _ if index + 1 == limit => None,
            "" => text.char_indices().nth(1).map(|(at, _)| at),
            _ => text.find(separator),
        };
        let Some(cut) = cut else { return Some(text) };
        rest = Some(&text[cut + separator.len()..]);
        Some(&text[..if keep { cut + separator.len() } else { cut }])
    })
}

pub(super) fn join<T: AsRef<str>>(cx: &Context<'_>, parts: &[T], separator: &str) -> Result<Value> {
    cx.afford(parts.len(), separator.len())?;
    Ok(parts.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(separator).into())
}

pub(super) fn replace(cx: &Context<'_>, text: &str, old: &str, new: &str, limit: usize) -> Result<String> {
    cx.afford(text.matches(old).take(limit).count(), new.len())?;
    Ok(text.replacen(old, new, limit))
}

pub(super) fn repeat(cx: &Context<'_>, text: &str, count: usize) -> Result<String> {
    cx.afford(count, text.len())?;
    Ok(text.repeat(count))
}

pub(super) fn trim<'t>(text: &'t str, set: &str) -> &'t str {
    let set: std::collections::BTreeSet<char> = set.chars().collect();
    text.trim_matches(|c| set.contains(&c))
}

pub(super) fn strip_prefix<'t>(text: &'t str, prefix: &str) -> &'t str {
    text.strip_prefix(prefix).unwrap_or(text)
}

pub(super) fn strip_suffix<'t>(text: &'t str, suffix: &str) -> &'t str {
    text.strip_suffix(suffix).unwrap_or(text)
}

pub(super) fn to_base64(bytes: impl AsRef<[u8]>) -> Value {
    STANDARD.encode(bytes).into()
}

/// As in Go, line breaks are skipped, and so are the spare bits of the last character.
pub(super) fn decode_base64(text: &str) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
    );
    LENIENT.decode(text.replace(['\r', '\n'], "")).ok()
}

/// Each byte that is not UTF-8 becomes U+FFFD, as it does when Go writes JSON.
pub(super) fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    text
}

/// Go maps one character to one, so `ß` has no capital.
pub(super) fn upper(c: char) -> char {
    let mut capital = c.to_uppercase();
    if capital.len() == 1 { capital.next().unwrap_or(c) } else { c }
}

pub(super) fn lower(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

pub(super) fn to_json(cx: &Context<'_>, value: &Value, style: JsonStyle) -> Result<Value> {
    // Indenting adds two bytes a level to every line.
    let indenting = if style == JsonStyle::Indented { 2 * value.depth() / VALUE_BYTES } else { 0 };
    cx.afford(value.bytes(), 2 + indenting)?;
    Ok(to_json_in(&value.to_json()?, style).into())
}

pub(super) fn from_json(cx: &Context<'_>, text: &str) -> Result<Value> {
    // Every value but the first follows one of these, and the smallest map has room for a dozen.
    let values = text.bytes().map(|byte| match byte {
        b',' | b':' | b'[' => 1,
        b'{' => 10,
        _ => 0,
    });
    cx.afford(values.sum(), 2 * VALUE_BYTES)?;
    match serde_json::from_str(text) {
        Ok(json) => Ok(Value::from_json(json, true)),
        Err(error) => fail(format!("the text is not valid JSON: {error}")),
    }
}
