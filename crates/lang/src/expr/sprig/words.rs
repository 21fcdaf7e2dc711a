//! sprig's functions that work on the words of a text: their case, their initials and where lines break.

use std::sync::LazyLock;

use regex::Regex;

use super::function;
use crate::expr::Result;
use crate::expr::context::Context;
use crate::expr::function::{Function, ok};
use crate::expr::strings::{self, lower, upper};
use crate::expr::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("title", 1..=1, |_, a| {
        let separates =
            |c: char| if c.is_ascii() { !c.is_ascii_alphanumeric() && c != '_' } else { c.is_whitespace() };
        ok(with_initials(a.text(0)?, separates, upper))
    }),
    function("untitle", 1..=1, |_, a| ok(with_initials(a.text(0)?, char::is_whitespace, lower))),
    function("swapcase", 1..=1, |_, a| {
        ok(a.text(0)?.chars().map(|c| if c.is_lowercase() { upper(c) } else { lower(c) }).collect::<String>())
    }),
    function("initials", 1..=1, |_, a| {
        ok(a.text(0)?.split_whitespace().filter_map(|word| word.chars().next()).collect::<String>())
    }),
    function("snakecase", 1..=1, |_, a| ok(delimited(a.text(0)?, '_'))),
    function("kebabcase", 1..=1, |_, a| ok(delimited(a.text(0)?, '-'))),
    function("camelcase", 1..=1, |_, a| ok(pascal_case(a.text(0)?))),
    function("abbrev", 2..=2, |_, a| ok(abbreviate(a.text(1)?, 0, a.int(0)?))),
    function("abbrevboth", 3..=3, |_, a| ok(abbreviate(a.text(2)?, a.int(0)?, a.int(1)?))),
    function("wrap", 2..=2, |cx, a| wrap(cx, a.text(1)?, a.int(0)?, "\n", false)),
    function("wrapWith", 3..=3, |cx, a| {
        wrap(cx, a.text(2)?, a.int(0)?, Some(a.text(1)?).filter(|end| !end.is_empty()).unwrap_or("\n"), true)
    }),
];

fn with_initials(text: &str, separates: fn(char) -> bool, change: fn(char) -> char) -> String {
    let before = [' '].into_iter().chain(text.chars());
    text.chars().zip(before).map(|(c, before)| if separates(before) { change(c) } else { c }).collect()
}

fn is_connector(c: char) -> bool {
    c == '_' || c == '-' || c.is_whitespace()
}

/// One connector between two words goes, and the capitals that start a word become one.
fn pascal_case(text: &str) -> String {
    let words = text.trim_start_matches(is_connector);
    let mut out = text[..text.len() - words.len()].to_owned();
    if words.is_empty() {
        // sprig repeats the last character of a text that has no word.
        out.extend(text.chars().last());
    }
    let (mut starts_word, mut in_capitals) = (true, false);
    let mut chars = words.chars().peekable();
    while let Some(c) = chars.next() {
        if is_connector(c) {
            starts_word = chars.peek().is_some_and(|next| !is_connector(*next));
            out.extend((!starts_word).then_some(c));
        } else {
            in_capitals = c.is_uppercase() && (starts_word || in_capitals);
            out.push(if starts_word {
                upper(c)
            } else if in_capitals {
                lower(c)
            } else {
                c
            });
            starts_word = false;
        }
    }
    out
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Connector,
    Punctuation,
    Capitalised,
    Letters,
    Number,
    Other,
}

/// Runs of one kind of character. The last capital of an acronym belongs to the letters after it.
fn words(text: &str) -> Vec<(Kind, &str)> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        // Chinese characters do not count as letters here.
        let small = r"[\pL--\p{Lu}--[\x{3400}-\x{4D85}\x{4E00}-\x{9FCC}\x{20000}-\x{2B81D}]]";
        let other = format!(r"[^\s\pP\pN\p{{Lu}}{small}]");
        Regex::new(&format!(r"([-_\s]+)|(\pP+)|(\p{{Lu}}{small}+|\p{{Lu}}+)|({small}+)|(\pN+)|({other}+)"))
            .expect("the pattern is valid")
    });
    const KINDS: [Kind; 6] =
        [Kind::Connector, Kind::Punctuation, Kind::Capitalised, Kind::Letters, Kind::Number, Kind::Other];
    let mut words: Vec<(Kind, std::ops::Range<usize>)> = Vec::new();
    for groups in WORD.captures_iter(text) {
        let found =
            KINDS.into_iter().zip(groups.iter().skip(1)).find_map(|(kind, found)| Some((kind, found?)));
        let Some((mut kind, mut range)) = found.map(|(kind, found)| (kind, found.range())) else { continue };
        if kind == Kind::Letters
            && let Some((Kind::Capitalised, acronym)) = words.last_mut()
        {
            acronym.end = text.floor_char_boundary(acronym.end - 1);
            (kind, range.start) = (Kind::Capitalised, acronym.end);
        }
        words.push((kind, range));
    }
    words.into_iter().map(|(kind, range)| (kind, &text[range])).collect()
}

/// A number stays with the word before it, as in `v2`, unless small letters follow it, as in `http_2xx`.
fn delimited(text: &str, delimiter: char) -> String {
    let words = words(text);
    let mut out = String::with_capacity(text.len());
    let mut after_number = false;
    for (index, (kind, word)) in words.iter().enumerate() {
        let is_word = |kind: &Kind| !matches!(kind, Kind::Connector | Kind::Punctuation);
        let follows_word = words[..index].last().is_some_and(|(kind, _)| is_word(kind));
        let is_joined = match kind {
            Kind::Number | Kind::Letters if after_number => true,
            Kind::Number => words.get(index + 1).is_none_or(|(next, _)| *next != Kind::Letters),
            _ => false,
        };
        if follows_word && is_word(kind) && !is_joined {
            out.push(delimiter);
        }
        after_number = *kind == Kind::Number || (after_number && *kind == Kind::Letters);
        match kind {
            Kind::Connector => out.extend(word.chars().map(|_| delimiter)),
            Kind::Capitalised => out.extend(word.chars().map(lower)),
            _ => out.push_str(word),
        }
    }
    out
}

/// At most `width` bytes from about `offset` on, with dots for what is left out at either end.
fn abbreviate(text: &str, offset: i64, width: i64) -> String {
    let (bytes, length) = (text.as_bytes(), text.len() as i64);
    if width < 4 || (offset > 0 && width < 7) || length <= width {
        return text.to_owned();
    }
    let part = |from: i64, to: i64| strings::from_bytes(&bytes[from as usize..to as usize]);
    match offset.min(length - (width - 3)) {
        ..=4 => format!("{}...", part(0, width - 3)),
        from if from + width - 3 < length => format!("...{}...", part(from, from + width - 6)),
        from => format!("...{}", part(from, length)),
    }
}

/// Breaks lines at spaces. A word that is wider than a line, in bytes, is cut only if `cuts_words`.
fn wrap(cx: &Context<'_>, text: &str, width: i64, line_end: &str, cuts_words: bool) -> Result<Value> {
    let width = usize::try_from(width).unwrap_or(0).max(1);
    let is_space = |byte: &u8| *byte == b' ';
    let (mut out, mut rest) = (Vec::new(), text.as_bytes());
    while rest.len() > width {
        if let [b' ', after @ ..] = rest {
            rest = after;
            continue;
        }
        let (end, next) = match rest[..=width].iter().rposition(is_space) {
            Some(space) => (space, space + 1),
            None if cuts_words => (width, width),
            None => match rest.iter().position(is_space) {
                Some(space) => (space, space + 1),
                None => break,
            },
        };
        out.extend(rest[..end].iter().chain(line_end.as_bytes()));
        cx.afford(1, out.len())?;
        rest = &rest[next..];
    }
    out.extend(rest);
    ok(strings::from_bytes(&out))
}
