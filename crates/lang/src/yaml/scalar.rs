//! The type of a scalar, by the YAML 1.1 rules that Kubernetes' tools follow.

use base64::Engine;
use serde_json::Value;

use crate::diagnostic::quoted;

/// `tag` is the name of a core tag, such as `str`.
pub(super) fn resolve(text: &str, plain: bool, tag: Option<&str>) -> Result<Value, String> {
    let mismatch = |tag| format!("{} is not a !!{tag}", quoted(text));
    match tag {
        Some("binary") => {
            let bytes = base64::prelude::BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
            Ok(String::from_utf8_lossy(&bytes.map_err(|_| mismatch("binary"))?).into())
        }
        Some(tag @ ("int" | "float" | "bool" | "null")) => match (tag, unquoted(text)?) {
            ("int" | "float", value @ Value::Number(_))
            | ("bool", value @ Value::Bool(_))
            | ("null", value @ Value::Null) => Ok(value),
            _ => Err(mismatch(tag)),
        },
        None if plain => unquoted(text),
        _ => Ok(text.into()),
    }
}

/// What a parameter makes of a number or a boolean.
pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::Number(number) if number.is_f64() => number.as_f64().map(crate::gofmt::float_plain),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn unquoted(text: &str) -> Result<Value, String> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if matches!(text, ".nan" | ".NaN" | ".NAN")
            || matches!(text.strip_prefix(['+', '-']).unwrap_or(text), ".inf" | ".Inf" | ".INF") =>
        {
            return Err(format!("JSON has no number {text}: put it in quotes if it is text"));
        }
        _ if text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => {
            let digits = text.replace('_', "");
            integer(&digits).or_else(|| float(&digits)).unwrap_or_else(|| text.into())
        }
        _ => text.into(),
    })
}

fn integer(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with('+') {
        return None;
    }
    let size = u64::from_str_radix(digits, radix).ok()?;
    if text.starts_with('-') { 0_i64.checked_sub_unsigned(size).map(Value::from) } else { Some(size.into()) }
}

/// Go writes a whole float without its point, so `1.0` reaches the cluster as `1`.
fn float(text: &str) -> Option<Value> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
    let whole = number.fract() == 0.0 && number.abs() < i64::MAX as f64;
    Some(if whole { (number as i64).into() } else { number.into() })
}
