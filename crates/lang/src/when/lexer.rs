//! Cuts a `when` condition into govaluate's tokens.

use std::iter::Peekable;
use std::str::Chars;

use jiff::tz::TimeZone;

use super::Value;
use crate::gofmt::{excerpt, layout};

/// A quoted string in one of these forms is a number: its Unix time.
const TIME_LAYOUTS: &[&str] = &[
    layout::RFC3339,
    "2006-01-02",
    "2006-01-02 15:04",
    "2006-01-02 15:04:05",
    "2006-01-02 15:04:05-07:00",
    "2006-01-02T15Z0700",
    "2006-01-02T15:04Z0700",
    "2006-01-02T15:04:05Z0700",
    "Mon Jan _2 15:04:05 2006",
    "Mon Jan _2 15:04:05 MST 2006",
    "Mon Jan 02 15:04:05 -0700 2006",
    "3:04PM",
];

const OPERATORS: &[&str] = &[
    "==", "!=", "<", "<=", ">", ">=", "=~", "!~", "&&", "||", "+", "-", "*", "/", "%", "**", "&", "|", "^",
    "<<", ">>", "!", "~", "?", ":", "??",
];

pub(super) enum Token {
    Value(Value),
    Word(String),
    /// An operator, a comma or a parenthesis.
    Symbol(&'static str),
}

pub(super) fn tokens(text: &str) -> Result<Vec<Token>, String> {
    let mut chars = text.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(&c) = chars.peek() {
        tokens.push(match c {
            '0'..='9' | '.' => number(&mut chars)?,
            '"' | '\'' => quoted(enclosed(&mut chars, is_quote).ok_or("a quote is not closed")?),
            '[' => Token::Word(enclosed(&mut chars, |c| c == ']').ok_or("a bracket is not closed")?),
            '(' => single(&mut chars, "("),
            ')' => single(&mut chars, ")"),
            ',' => single(&mut chars, ","),
            _ if c.is_whitespace() => {
                chars.next();
                continue;
            }
            _ if c.is_alphabetic() => word(run(&mut chars, |c| c.is_alphanumeric() || c == '_' || c == '.'))?,
            _ => {
                // Adjacent punctuation is one token, so `1==-1` is not a comparison.
                let symbol = run(&mut chars, |c| {
                    !(c.is_alphanumeric() || c.is_whitespace() || is_quote(c) || "()[]".contains(c))
                });
                let known = OPERATORS.iter().find(|operator| **operator == symbol);
                Token::Symbol(
                    known.ok_or_else(|| invalid(&if symbol.is_empty() { c.to_string() } else { symbol }))?,
                )
            }
        });
    }
    Ok(tokens)
}

fn invalid(token: &str) -> String {
    format!("Invalid token: '{}'", excerpt(token))
}

/// Either quote ends a string, whichever opened it.
fn is_quote(c: char) -> bool {
    c == '"' || c == '\''
}

fn single(chars: &mut Peekable<Chars>, symbol: &'static str) -> Token {
    chars.next();
    Token::Symbol(symbol)
}

/// The longest run of characters that `belongs` accepts or that a backslash escapes.
fn run(chars: &mut Peekable<Chars>, belongs: impl Fn(char) -> bool) -> String {
    let mut text = String::new();
    while let Some(c) = chars.next_if(|c| *c == '\\' || belongs(*c)) {
        text.push(if c == '\\' { chars.next().unwrap_or(c) } else { c });
    }
    text
}

fn enclosed(chars: &mut Peekable<Chars>, closes: impl Fn(char) -> bool) -> Option<String> {
    chars.next();
    let text = run(chars, |c| !closes(c));
    chars.next().map(|_| text)
}

fn number(chars: &mut Peekable<Chars>) -> Result<Token, String> {
    let digits = run(chars, |c| c.is_ascii_digit() || c == '.');
    let number = if digits == "0" && chars.next_if_eq(&'x').is_some() {
        u64::from_str_radix(&run(chars, |c| c.is_ascii_hexdigit()), 16).ok().map(|n| n as f64)
    } else {
        digits.parse().ok()
    };
    number.map(|number| Token::Value(Value::Number(number))).ok_or_else(|| invalid(&digits))
}

fn quoted(text: String) -> Token {
    let time = TIME_LAYOUTS.iter().find_map(|form| layout::parse(&text, form, &TimeZone::UTC));
    Token::Value(time.map_or(Value::Text(text), |time| Value::Number(layout::unix_seconds(&time) as f64)))
}

fn word(word: String) -> Result<Token, String> {
    Ok(match word.as_str() {
        "true" => Token::Value(Value::Bool(true)),
        "false" => Token::Value(Value::Bool(false)),
        "in" | "IN" => Token::Symbol("in"),
        // govaluate reads a field access here, which can never succeed.
        _ if word.contains('.') => return Err(invalid(&word)),
        _ => Token::Word(word),
    })
}
