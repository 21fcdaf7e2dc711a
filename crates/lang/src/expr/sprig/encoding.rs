//! sprig's encodings and hashes.

use data_encoding::{BASE32, BASE32_NOPAD};
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha512};

use super::function;
use crate::expr::function::{Function, ok};
use crate::expr::value::Value;
use crate::expr::{ExprError, Result, strings};
use crate::gofmt::JsonStyle;

pub(super) const FUNCTIONS: &[Function] = &[
    function("b64enc", 1..=1, |_, a| ok(strings::to_base64(a.text(0)?))),
    function("b64dec", 1..=1, |_, a| {
        let text = a.text(0)?;
        ok(strings::decode_base64(text)
            .map_or_else(|| illegal(64, base64_fault(text)), |bytes| strings::from_bytes(&bytes)))
    }),
    function("b32enc", 1..=1, |_, a| ok(BASE32.encode(a.text(0)?.as_bytes()))),
    function("b32dec", 1..=1, |_, a| ok(from_base32(&a.text(0)?.replace(['\r', '\n'], "")))),
    function("toJson", 1..=1, |cx, a| or_empty(strings::to_json(cx, a.at(0), JsonStyle::Compact))),
    function("mustToJson", 1..=1, |cx, a| strings::to_json(cx, a.at(0), JsonStyle::Compact)),
    function("toPrettyJson", 1..=1, |cx, a| or_empty(strings::to_json(cx, a.at(0), JsonStyle::Indented))),
    function("mustToPrettyJson", 1..=1, |cx, a| strings::to_json(cx, a.at(0), JsonStyle::Indented)),
    function("toRawJson", 1..=1, |cx, a| strings::to_json(cx, a.at(0), JsonStyle::Raw)),
    function("fromJson", 1..=1, |cx, a| match strings::from_json(cx, a.text(0)?) {
        Err(ExprError::Eval(_)) => Ok(Value::Nil),
        other => other,
    }),
    function("mustFromJson", 1..=1, |cx, a| strings::from_json(cx, a.text(0)?)),
    function("sha1sum", 1..=1, |_, a| ok(hex(&Sha1::digest(a.text(0)?)))),
    function("sha256sum", 1..=1, |_, a| ok(hex(&Sha256::digest(a.text(0)?)))),
    function("sha512sum", 1..=1, |_, a| ok(hex(&Sha512::digest(a.text(0)?)))),
    function("adler32sum", 1..=1, |_, a| ok(adler2::adler32_slice(a.text(0)?.as_bytes()).to_string())),
];

fn or_empty(result: Result<Value>) -> Result<Value> {
    if let Err(ExprError::Eval(_)) = result { ok("") } else { result }
}

/// sprig gives Go's message as the result.
fn illegal(base: u8, offset: usize) -> String {
    format!("illegal base{base} data at input byte {offset}")
}

/// Where Go gives up on text that is not base64.
fn base64_fault(text: &str) -> usize {
    let mut bytes = text.bytes().enumerate().filter(|(_, byte)| !b"\r\n".contains(byte)).peekable();
    let is_digit = |(_, byte): &(usize, u8)| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    let digits = std::iter::from_fn(|| bytes.next_if(is_digit)).count() % 4;
    let end = (text.len(), 0);
    match (digits, bytes.next(), bytes.next().unwrap_or(end)) {
        (_, None, _) => text.len() - digits,
        (2, Some((_, b'=')), (_, b'=')) => bytes.next().unwrap_or(end).0,
        (2, Some((_, b'=')), (next, _)) if next < text.len() => next - 1,
        (2 | 3, Some((_, b'=')), (next, _)) => next,
        (_, Some((at, _)), _) => at,
    }
}

fn from_base32(text: &str) -> String {
    let rest = text.trim_start_matches(|c| matches!(c, 'A'..='Z' | '2'..='7'));
    let (digits, last) = (&text[..text.len() - rest.len()], (text.len() - rest.len()) % 8);
    let padding = rest.bytes().take(8 - last).take_while(|byte| *byte == b'=').count();
    let fault = match last {
        0 if rest.is_empty() => None,
        _ if rest.is_empty() => Some(text.len() - last),
        _ if padding == 0 || last < 2 || rest.len() > 8 => Some(digits.len()),
        _ if rest.len() < 8 - last => Some(text.len()),
        _ if padding < 8 - last => Some(digits.len() + padding - 1),
        _ => matches!(last, 3 | 6).then_some(digits.len()),
    };
    let mut lenient = BASE32_NOPAD.specification();
    lenient.check_trailing_bits = false;
    let bytes = lenient.encoding().ok().and_then(|encoding| encoding.decode(digits.as_bytes()).ok());
    match (fault, bytes) {
        (None, Some(bytes)) => strings::from_bytes(&bytes),
        _ => illegal(32, fault.unwrap_or(0)),
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
