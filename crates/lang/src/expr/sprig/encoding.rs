//! sprig's encodings and hashes.

use sha1::Sha1;
use sha2::{Digest, Sha256, Sha512};

use crate::expr::function::{Function, function, ok};
use crate::expr::value::Value;
use crate::expr::{ExprError, strings};
use crate::gofmt::JsonStyle;

pub(super) const FUNCTIONS: &[Function] = &[
    function("b64enc", 1..=1, |_, a| ok(strings::to_base64(a.text(0)?))),
    // sprig gives its error message as the result, which would then reach a pod as data.
    function("b64dec", 1..=1, |_, a| strings::from_base64(a.text(0)?)),
    function("toJson", 1..=1, |cx, a| strings::to_json(cx, a.at(0), JsonStyle::Compact)),
    function("toPrettyJson", 1..=1, |cx, a| strings::to_json(cx, a.at(0), JsonStyle::Indented)),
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

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
