//! Cuts an expression into tokens.

use std::fmt;
use std::str::Chars;

use super::{ExprError, Result};
use crate::gofmt::{excerpt, parse_int};

/// Longer spellings come before their prefixes. `@` and `=~` serve only JSONPath filters.
const SYMBOLS: &[&str] = &[
    "==", "!=", "<=", ">=", "&&", "||", "**", "??", "?.", "..", "::", "=~", "<", ">", "+", "-", "*", "/",
    "%", "^", "!", "?", ":", ";", ",", ".", "|", "=", "(", ")", "[", "]", "{", "}", "@",
];

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Token<'s> {
    Int(i64),
    Float(f64),
    Text(String),
    /// A name or a keyword.
    Word(&'s str),
    /// What follows `#`: nothing, `index` or `acc`.
    Pointer(&'s str),
    Symbol(&'static str),
    End,
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Token::Int(_) | Token::Float(_) => f.write_str("number"),
            Token::Text(_) => f.write_str("string"),
            Token::Word(word) => write!(f, "`{}`", excerpt(word)),
            Token::Pointer(name) => write!(f, "`#{}`", excerpt(name)),
            Token::Symbol(symbol) => write!(f, "`{symbol}`"),
            Token::End => f.write_str("end of the expression"),
        }
    }
}

pub(super) fn syntax_error(source: &str, offset: usize, message: impl Into<String>) -> ExprError {
    ExprError::Syntax { message: message.into(), position: source[..offset].chars().count() + 1 }
}

/// The tokens with their byte offsets. The last one is `End`.
pub(super) fn tokens(source: &str) -> Result<Vec<(Token<'_>, usize)>> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        let offset = source.len() - rest.len();
        let (token, after) = next(first, rest).map_err(|message| syntax_error(source, offset, message))?;
        tokens.extend(token.map(|token| (token, offset)));
        rest = after.trim_start();
    }
    tokens.push((Token::End, source.len()));
    Ok(tokens)
}

/// A token, or `None` for a comment, and the text after it.
fn next(first: char, text: &str) -> Result<(Option<Token<'_>>, &str), String> {
    let after = &text[first.len_utf8()..];
    let (token, rest) = match first {
        '/' if after.starts_with('/') => {
            return Ok((None, after.split_once('\n').map_or("", |(_, rest)| rest)));
        }
        '/' if after.starts_with('*') => {
            return Ok((None, after[1..].split_once("*/").ok_or("the comment is not closed")?.1));
        }
        '0'..='9' => number(text)?,
        '.' if after.starts_with(|c: char| c.is_ascii_digit()) => number(text)?,
        '"' | '\'' => quoted(first, after)?,
        '`' => raw(after)?,
        '#' => {
            let (name, rest) = split_word(after);
            (Token::Pointer(name), rest)
        }
        _ if is_word(first) => {
            let (word, rest) = split_word(text);
            (Token::Word(word), rest)
        }
        _ => {
            let symbol = SYMBOLS.iter().find(|symbol| text.starts_with(**symbol));
            let symbol = symbol.ok_or_else(|| format!("unexpected character {first:?}"))?;
            (Token::Symbol(symbol), &text[symbol.len()..])
        }
    };
    Ok((Some(token), rest))
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()))
}

fn number(text: &str) -> Result<(Token<'_>, &str), String> {
    let hexadecimal = text.starts_with("0x") || text.starts_with("0X");
    let mut rest = split_word(text).1;
    if rest.starts_with('.') && !rest.starts_with("..") {
        rest = split_word(&rest[1..]).1;
    }
    if !hexadecimal && text[..text.len() - rest.len()].ends_with(['e', 'E']) && rest.starts_with(['+', '-']) {
        rest = split_word(&rest[1..]).1;
    }
    let literal = &text[..text.len() - rest.len()];
    let token = if !hexadecimal && literal.contains(['.', 'e', 'E']) {
        literal.replace('_', "").parse().ok().filter(|float: &f64| float.is_finite()).map(Token::Float)
    } else {
        parse_int(literal).map(Token::Int)
    };
    Ok((token.ok_or_else(|| format!("invalid number {}", excerpt(literal)))?, rest))
}

fn quoted(quote: char, body: &str) -> Result<(Token<'_>, &str), String> {
    let mut text = String::new();
    let mut chars = body.chars();
    loop {
        match chars.next() {
            None | Some('\n') => return Err("the string is not closed".to_owned()),
            Some('\\') => text.push(
                escape(&mut chars).ok_or(r"the string has an invalid escape (write \\ for a backslash)")?,
            ),
            Some(c) if c == quote => return Ok((Token::Text(text), chars.as_str())),
            Some(c) => text.push(c),
        }
    }
}

fn escape(chars: &mut Chars<'_>) -> Option<char> {
    let text = chars.as_str();
    let (digits, radix) = match chars.next()? {
        'a' => return Some('\u{7}'),
        'b' => return Some('\u{8}'),
        'f' => return Some('\u{c}'),
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'v' => return Some('\u{b}'),
        c @ ('\\' | '"' | '\'') => return Some(c),
        'x' => (1..3, 16),
        'u' if text[1..].starts_with('{') => {
            let (digits, rest) = text[2..].split_once('}')?;
            *chars = rest.chars();
            return u32::from_str_radix(digits, 16).ok().and_then(char::from_u32);
        }
        'u' => (1..5, 16),
        'U' => (1..9, 16),
        '0'..='3' => (0..3, 8),
        _ => return None,
    };
    *chars = text.get(digits.end..)?.chars();
    u32::from_str_radix(&text[digits], radix).ok().and_then(char::from_u32)
}

/// Between backticks nothing is an escape, except that two backticks stand for one.
fn raw(mut rest: &str) -> Result<(Token<'_>, &str), String> {
    let mut text = String::new();
    loop {
        let (part, after) = rest.split_once('`').ok_or("the string is not closed")?;
        text.push_str(part);
        match after.strip_prefix('`') {
            Some(after) => rest = after,
            None => return Ok((Token::Text(text), after)),
        }
        text.push('`');
    }
}
