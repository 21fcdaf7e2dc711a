//! Turns a file's bytes into text: UTF-8, or UTF-16 with a byte order mark.

use std::borrow::Cow;

use super::{LineColumn, MAX_FILE_BYTES, Problem};

pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        let message = format!("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
        return Err(Problem::new(LineColumn::START, message));
    }
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(Problem::new(LineColumn::START, "the file is UTF-32: save it as UTF-8"));
        }
        [0xff, 0xfe, rest @ ..] => Cow::Owned(utf16(rest, u16::from_le_bytes)?),
        [0xfe, 0xff, rest @ ..] => Cow::Owned(utf16(rest, u16::from_be_bytes)?),
        [1..=0xff, 0, 1..=0xff, 0, ..] | [0, 1..=0xff, 0, 1..=0xff, ..] => {
            let message = "the file looks like UTF-16 without a byte order mark: save it as UTF-8";
            return Err(Problem::new(LineColumn::START, message));
        }
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Cow::Borrowed(utf8(rest)?),
    };
    // The parser would take a NUL for the end of the file, and drop the rest in silence.
    match text.bytes().position(|byte| byte < b' ' && !b"\t\r\n".contains(&byte)) {
        Some(at) => {
            let message =
                format!("the control character U+{:04X} is not allowed in YAML", text.as_bytes()[at]);
            Err(Problem::new(end_of(&text[..at]), message))
        }
        None => Ok(text),
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, Problem> {
    str::from_utf8(bytes).map_err(|error| {
        let (valid, rest) = bytes.split_at(error.valid_up_to());
        let message = format!(
            "the byte 0x{:02X} is not valid UTF-8: if the file is Latin-1 or Windows-1252, save it as UTF-8",
            rest[0]
        );
        Problem::new(end_of(&String::from_utf8_lossy(valid)), message)
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        let unpaired =
            |_| Problem::new(end_of(&text), "the file is not valid UTF-16: a surrogate has no pair");
        text.push(decoded.map_err(unpaired)?);
    }
    if odd.is_empty() {
        Ok(text)
    } else {
        Err(Problem::new(end_of(&text), "the file is not valid UTF-16: it ends in half a character"))
    }
}

fn end_of(text: &str) -> LineColumn {
    let last_line = text.rsplit('\n').next().unwrap_or_default();
    LineColumn { line: text.matches('\n').count() as u32 + 1, column: last_line.chars().count() as u32 + 1 }
}
