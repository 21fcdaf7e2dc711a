//! Text as Go's `strconv.Quote` writes it.

use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;

pub(crate) fn quote(text: &str) -> String {
    let mut out = String::from('"');
    for c in text.chars() {
        let _ = match c {
            '"' | '\\' => write!(out, "\\{c}"),
            '\u{7}'..='\r' => write!(out, "\\{}", char::from(b"abtnvfr"[c as usize - 7])),
            _ if c.is_ascii_control() => write!(out, "\\x{:02x}", u32::from(c)),
            _ if is_printable(c) => out.write_char(c),
            ..='\u{ffff}' => write!(out, "\\u{:04x}", u32::from(c)),
            _ => write!(out, "\\U{:08x}", u32::from(c)),
        };
    }
    out + "\""
}

/// The JSON of an item of `withItems` whose tags have been replaced. Argo quotes a simple tag's value as it
/// puts it into the `written` JSON, and the escapes of what is not printable then stay in the item.
pub fn with_quoted_values(json: String, written: &str) -> String {
    let is_escaped = |c: char| !is_printable(c) && c <= '\u{ffff}' && !written.contains(c);
    if json.is_ascii() || written.contains("{{=") {
        return json;
    }
    json.chars().map(|c| if is_escaped(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

/// ASCII's control characters are left to the caller.
fn is_printable(c: char) -> bool {
    static PRINTABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\pL\pM\pN\pP\pS]").expect("the pattern is valid"));
    c.is_ascii() || PRINTABLE.is_match(c.encode_utf8(&mut [0; 4]))
}
