//! sprig's random values. They follow from the scope's seed, and are as secret as it is.

use std::ops::RangeInclusive;

use super::function;
use crate::expr::context::Context;
use crate::expr::function::{Function, ok};
use crate::expr::value::Value;
use crate::expr::{Result, fail, strings};

pub(super) const FUNCTIONS: &[Function] = &[
    function("randAlphaNum", 1..=1, |cx, a| text(cx, a.int(0)?, &[b'0'..=b'9', b'A'..=b'Z', b'a'..=b'z'])),
    function("randAlpha", 1..=1, |cx, a| text(cx, a.int(0)?, &[b'A'..=b'Z', b'a'..=b'z'])),
    function("randNumeric", 1..=1, |cx, a| text(cx, a.int(0)?, &[b'0'..=b'9'])),
    function("randAscii", 1..=1, |cx, a| text(cx, a.int(0)?, &[b' '..=b'~'])),
    function("randBytes", 1..=1, |cx, a| ok(strings::to_base64(draw(cx, a.count(0)?, &[0..=u8::MAX])?))),
    function("randInt", 2..=2, |cx, a| match (a.int(0)?, a.int(1)?) {
        (low, high) if low < high => ok(low.wrapping_add_unsigned(cx.random() % high.abs_diff(low))),
        _ => fail("the maximum must be above the minimum"),
    }),
    function("uuidv4", 0..=0, |cx, _| ok(uuid(cx))),
    function("shuffle", 1..=1, |cx, a| shuffle(cx, a.text(0)?)),
];

fn shuffle(cx: &mut Context<'_>, text: &str) -> Result<Value> {
    cx.steps(text.len())?;
    let mut chars: Vec<char> = text.chars().collect();
    for last in (1..chars.len()).rev() {
        chars.swap(last, (cx.random() % (last as u64 + 1)) as usize);
    }
    ok(String::from_iter(chars))
}

fn draw(cx: &mut Context<'_>, count: usize, ranges: &[RangeInclusive<u8>]) -> Result<Vec<u8>> {
    let alphabet: Vec<u8> = ranges.iter().cloned().flatten().collect();
    cx.afford(count, 1)?;
    (0..count).map(|_| cx.step().map(|()| alphabet[(cx.random() % alphabet.len() as u64) as usize])).collect()
}

fn text(cx: &mut Context<'_>, count: i64, ranges: &[RangeInclusive<u8>]) -> Result<Value> {
    ok(draw(cx, usize::try_from(count).unwrap_or(0), ranges)?.into_iter().map(char::from).collect::<String>())
}

fn uuid(cx: &mut Context<'_>) -> String {
    let version_4 = cx.random() & !0xf000 | 0x4000;
    let variant_1 = cx.random() >> 2 | 1 << 63;
    let hex = format!("{version_4:016x}{variant_1:016x}");
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
