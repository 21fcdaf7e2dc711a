//! JSON as Go's `encoding/json` writes it.

use std::fmt::Write;

use serde_json::Value;

use super::number::float_json;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum JsonStyle {
    Compact,
    /// Two spaces a level.
    Indented,
    /// Compact, with `<`, `>` and `&` left as they are.
    Raw,
}

/// Go's `json.Marshal`: compact, keys sorted, `<`, `>` and `&` escaped, and `1.0` written as `1`.
pub fn to_json(value: &Value) -> String {
    to_json_in(value, JsonStyle::Compact)
}

pub(crate) fn to_json_in(value: &Value, style: JsonStyle) -> String {
    let mut writer = Writer { out: String::new(), style };
    writer.value(value, 0);
    writer.out
}

/// Go's `json.Marshal` of text that is JSON already: it loses its white space, and `<`, `>` and `&` are
/// escaped. Numbers, other escapes and the order of keys stay as written.
pub fn compact(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    let (mut quoted, mut escaped) = (false, false);
    for c in json.chars() {
        match c {
            ' ' | '\t' | '\n' | '\r' if !quoted => {}
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => _ = write!(out, "\\u{:04x}", u32::from(c)),
            _ => out.push(c),
        }
        quoted ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
    }
    out
}

/// Go's `json.Unmarshal` into `any`: every number becomes a float.
pub fn parse_json(json: &str) -> Option<Value> {
    fn to_floats(value: &mut Value) {
        match value {
            Value::Number(number) => *value = number.as_f64().into(),
            Value::Array(items) => items.iter_mut().for_each(to_floats),
            Value::Object(fields) => fields.values_mut().for_each(to_floats),
            _ => {}
        }
    }
    let mut value = serde_json::from_str(json).ok()?;
    to_floats(&mut value);
    Some(value)
}

/// Turns the escapes of `<`, `>` and `&` back, as Argo does for the fields of an item.
pub fn unescape_html(json: &str) -> String {
    json.replace("\\u003c", "<").replace("\\u003e", ">").replace("\\u0026", "&")
}

/// A list of parameters as Argo writes it: Go puts a struct's fields in the order of their declaration.
pub fn parameters_json(parameters: &[Value]) -> String {
    const PARAMETER: &[&str] =
        &["name", "default", "value", "valueFrom", "globalName", "enum", "description"];
    const VALUE_FROM: &[&str] = &[
        "path",
        "jsonPath",
        "jqFilter",
        "event",
        "parameter",
        "supplied",
        "configMapKeyRef",
        "default",
        "expression",
    ];
    fn record(value: &Value, fields: &[&str]) -> String {
        let member = |field: &&str| {
            let text = match (*field, value.get(field).filter(|member| !member.is_null())?) {
                ("valueFrom", member) => record(member, VALUE_FROM),
                ("configMapKeyRef", member) => record(member, &["name", "key", "optional"]),
                (_, member) => to_json(member),
            };
            Some(format!("\"{field}\":{text}"))
        };
        format!("{{{}}}", fields.iter().filter_map(member).collect::<Vec<_>>().join(","))
    }
    if parameters.is_empty() {
        return "null".to_owned();
    }
    format!("[{}]", parameters.iter().map(|one| record(one, PARAMETER)).collect::<Vec<_>>().join(","))
}

struct Writer {
    out: String,
    style: JsonStyle,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::Null => self.out.push_str("null"),
            Value::Bool(flag) => self.out.push_str(if *flag { "true" } else { "false" }),
            Value::Number(number) => self.out.push_str(&match number.as_f64() {
                Some(float) if number.is_f64() => float_json(float),
                _ => number.to_string(),
            }),
            Value::String(text) => self.string(text),
            Value::Array(items) => self.members(['[', ']'], items.iter().map(|item| (None, item)), depth),
            Value::Object(map) => {
                let mut fields: Vec<_> = map.iter().map(|(key, value)| (Some(key.as_str()), value)).collect();
                fields.sort_by_key(|(key, _)| *key);
                self.members(['{', '}'], fields.into_iter(), depth);
            }
        }
    }

    fn members<'v>(
        &mut self,
        [open, close]: [char; 2],
        members: impl Iterator<Item = (Option<&'v str>, &'v Value)>,
        depth: usize,
    ) {
        self.out.push(open);
        let mut empty = true;
        for (key, value) in members {
            if !std::mem::take(&mut empty) {
                self.out.push(',');
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.out.push_str(if self.style == JsonStyle::Indented { ": " } else { ":" });
            }
            self.value(value, depth + 1);
        }
        if !empty {
            self.new_line(depth);
        }
        self.out.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if self.style == JsonStyle::Indented {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n("  ", depth));
        }
    }

    fn string(&mut self, text: &str) {
        self.out.push('"');
        for c in text.chars() {
            match c {
                '"' | '\\' => self.out.extend(['\\', c]),
                '\n' => self.out.push_str("\\n"),
                '\r' => self.out.push_str("\\r"),
                '\t' => self.out.push_str("\\t"),
                '\u{8}' => self.out.push_str("\\b"),
                '\u{c}' => self.out.push_str("\\f"),
                '<' | '>' | '&' if self.style == JsonStyle::Raw => self.out.push(c),
                '<' | '>' | '&' | '\0'..' ' | '\u{2028}' | '\u{2029}' => {
                    let _ = write!(self.out, "\\u{:04x}", u32::from(c));
                }
                _ => self.out.push(c),
            }
        }
        self.out.push('"');
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sorts_keys_and_escapes_html() {
        let value = json!({"b": "<a> & \"é\"\n\u{1}\u{2028}", "a": [null, true, {}]});
        assert_eq!(to_json(&value), r#"{"a":[null,true,{}],"b":"\u003ca\u003e \u0026 \"é\"\n\u0001\u2028"}"#);
    }

    #[test]
    fn text_that_is_json_already_keeps_its_numbers_and_its_order() {
        let compacted = compact("{ \"z\": 3.10,\n\"a\": [\"x <\\\" & \\\\\", 1E3 ] }");
        assert_eq!(compacted, r#"{"z":3.10,"a":["x \u003c\" \u0026 \\",1E3]}"#);
        assert_eq!(unescape_html(&compacted), r#"{"z":3.10,"a":["x <\" & \\",1E3]}"#);
    }

    #[test]
    fn parameters_have_their_fields_in_argos_order() {
        let from = json!({"default": "d", "configMapKeyRef": {"key": "k", "name": "c"}});
        assert_eq!(
            parameters_json(&[json!({"description": "<", "name": "a", "value": "1", "valueFrom": from})]),
            r#"[{"name":"a","value":"1","valueFrom":{"configMapKeyRef":{"name":"c","key":"k"},"default":"d"},"description":"\u003c"}]"#
        );
        assert_eq!(parameters_json(&[]), "null");
    }

    #[test]
    fn writes_numbers_as_go_does() {
        let value = json!([1.0, -0.5, 1e20, 1e21, 0.000001, 1.5e-7, u64::MAX]);
        assert_eq!(
            to_json(&value),
            "[1,-0.5,100000000000000000000,1e+21,0.000001,1.5e-7,18446744073709551615]"
        );
    }
}
