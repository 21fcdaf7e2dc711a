//! `when` conditions. They are in govaluate's language, not expr's, and are read only after their
//! tags have been substituted.

mod lexer;
#[cfg(test)]
mod tests;

use std::fmt;
use std::iter::Peekable;

use lexer::Token;

use crate::gofmt::{compile_regex, excerpt, float_text};

/// Holds two of the largest step results, so that they can be compared.
const MAX_BYTES: usize = 1 << 20;
const MAX_TOKENS: usize = 10_000;
const MAX_DEPTH: usize = 64;

/// Compiling a pattern costs far more than any other operator.
const MAX_PATTERNS: usize = 100;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WhenError {
    #[error(
        "Invalid 'when' expression '{when}': {reason} (hint: try wrapping the affected expression in quotes (\"))"
    )]
    Invalid { when: String, reason: String },
    #[error("Failed to evaluate 'when' expression '{when}': {reason}")]
    Failed { when: String, reason: String },
    #[error("Expected boolean evaluation for '{when}'. Got {got}")]
    NotBoolean { when: String, got: String },
}

/// Judges the `when` of a step or task, in which a bare word is a string. An empty one is true.
pub fn evaluate(substituted: &str) -> Result<bool, WhenError> {
    judge(substituted, BareWords::Strings)
}

/// Judges the `when` of a CronWorkflow, in which a bare word is an error. An empty one is true.
pub fn evaluate_strict(substituted: &str) -> Result<bool, WhenError> {
    judge(substituted, BareWords::Refused)
}

fn judge(text: &str, words: BareWords) -> Result<bool, WhenError> {
    if text.is_empty() {
        return Ok(true);
    }
    let when = excerpt(text);
    match Reader::read(text, words) {
        Ok(Ok(Value::Bool(verdict))) => Ok(verdict),
        Ok(Ok(other)) => Err(WhenError::NotBoolean { when, got: excerpt(&other.to_string()) }),
        Ok(Err(reason)) => Err(WhenError::Failed { when, reason }),
        Err(reason) => Err(WhenError::Invalid { when, reason }),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum BareWords {
    Strings,
    Refused,
}

#[derive(PartialEq)]
enum Value {
    /// What `false ? x` gives, for a `:` to replace.
    Nil,
    Bool(bool),
    Number(f64),
    Text(String),
    List(Vec<Value>),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Nil => f.write_str("<nil>"),
            Value::Bool(flag) => write!(f, "{flag}"),
            Value::Number(number) => f.write_str(&float_text(*number)),
            Value::Text(text) => f.write_str(text),
            Value::List(items) => {
                write!(f, "[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(" "))
            }
        }
    }
}

/// A value, or why there is none. The reader computes as it parses, so a failure travels as data
/// until it is known that no `&&`, `||` or `?` cuts it off.
type Computed = Result<Value, String>;

/// Every binary operator groups to the left. Higher binds tighter.
fn precedence(symbol: &str) -> Option<u8> {
    Some(match symbol {
        "?" | ":" | "??" => 1,
        "||" => 2,
        "&&" => 3,
        "==" | "!=" | "<" | "<=" | ">" | ">=" | "=~" | "!~" | "in" => 4,
        "&" | "|" | "^" => 5,
        "<<" | ">>" => 6,
        "+" | "-" => 7,
        "*" | "/" | "%" => 8,
        "**" => 9,
        _ => return None,
    })
}

struct Reader {
    tokens: Peekable<std::vec::IntoIter<Token>>,
    words: BareWords,
}

impl Reader {
    /// The outer error is one of syntax.
    fn read(text: &str, words: BareWords) -> Result<Computed, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it is longer than {} MiB", MAX_BYTES >> 20));
        }
        let tokens = lexer::tokens(text)?;
        if tokens.len() > MAX_TOKENS {
            return Err(format!("it has more than {MAX_TOKENS} parts"));
        }
        if tokens.iter().filter(|token| matches!(token, Token::Symbol("=~" | "!~"))).count() > MAX_PATTERNS {
            return Err(format!("it has more than {MAX_PATTERNS} regular expressions"));
        }
        let mut reader = Reader { tokens: tokens.into_iter().peekable(), words };
        let outcome = reader.list(0)?;
        match reader.tokens.next() {
            None => Ok(outcome),
            extra => Err(unexpected(extra)),
        }
    }

    fn eat(&mut self, wanted: &str) -> bool {
        self.tokens.next_if(|token| matches!(token, Token::Symbol(symbol) if *symbol == wanted)).is_some()
    }

    fn list(&mut self, depth: usize) -> Result<Computed, String> {
        let first = self.binary(0, depth)?;
        let mut others = Vec::new();
        while self.eat(",") {
            others.push(self.binary(0, depth)?);
        }
        Ok(if others.is_empty() {
            first
        } else {
            [first].into_iter().chain(others).collect::<Result<_, _>>().map(Value::List)
        })
    }

    fn binary(&mut self, floor: u8, depth: usize) -> Result<Computed, String> {
        let mut left = self.operand(depth)?;
        while let Some(&Token::Symbol(symbol)) = self.tokens.peek()
            && let Some(level) = precedence(symbol).filter(|level| *level > floor)
        {
            self.tokens.next();
            let right = self.binary(level, depth + 1)?;
            left = left.and_then(|left| combine(symbol, left, right));
        }
        Ok(left)
    }

    fn operand(&mut self, depth: usize) -> Result<Computed, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it nests more than {MAX_DEPTH} deep"));
        }
        Ok(match self.tokens.next() {
            Some(Token::Value(value)) => Ok(value),
            Some(Token::Word(word)) if self.words == BareWords::Strings => Ok(Value::Text(word)),
            Some(Token::Word(word)) => Err(format!("the word {} needs quotes", excerpt(&word))),
            Some(Token::Symbol("(")) => {
                let inner = self.list(depth + 1)?;
                if !self.eat(")") {
                    return Err(unexpected(self.tokens.next()));
                }
                inner
            }
            Some(Token::Symbol(symbol @ ("!" | "-" | "~"))) => {
                self.operand(depth + 1)?.and_then(|value| match (symbol, value) {
                    ("!", Value::Bool(flag)) => Ok(Value::Bool(!flag)),
                    ("-", Value::Number(number)) => Ok(Value::Number(-number)),
                    ("~", Value::Number(number)) => Ok(Value::Number(!(number as i64) as f64)),
                    (_, value) => Err(format!("'{symbol}' cannot be used with {}", describe(&value))),
                })
            }
            other => return Err(unexpected(other)),
        })
    }
}

fn unexpected(token: Option<Token>) -> String {
    match token {
        None => "it ends too early".to_owned(),
        Some(Token::Symbol(symbol)) => format!("unexpected '{symbol}'"),
        Some(Token::Word(word)) => format!("unexpected '{}'", excerpt(&word)),
        Some(Token::Value(value)) => format!("unexpected {}", describe(&value)),
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::Text(text) => format!("the string '{}'", excerpt(text)),
        other => excerpt(&other.to_string()),
    }
}

fn combine(symbol: &str, left: Value, right: Computed) -> Computed {
    use Value::{Bool, List, Nil, Number, Text};
    match (symbol, &left) {
        ("&&", Bool(false)) | ("||", Bool(true)) => return Ok(left),
        ("?", Bool(false)) => return Ok(Nil),
        ("?", Bool(true)) | (":" | "??", Nil) => return right,
        (":" | "??", _) => return Ok(left),
        _ => {}
    }
    let right = right?;
    let result = match (symbol, &left, &right) {
        ("&&" | "||", Bool(_), Bool(flag)) => Some(Bool(*flag)),
        ("==", ..) => Some(Bool(left == right)),
        ("!=", ..) => Some(Bool(left != right)),
        ("in", _, List(items)) => Some(Bool(items.contains(&left))),
        ("=~" | "!~", Text(text), Text(pattern)) => {
            Some(Bool(compile_regex(pattern)?.is_match(text) == (symbol == "=~")))
        }
        ("+", Text(_), _) | ("+", _, Text(_)) => Some(Text(format!("{left}{right}"))),
        (_, Text(a), Text(b)) => compare(symbol, a, b),
        (_, Number(a), Number(b)) => compare(symbol, a, b).or_else(|| arithmetic(symbol, *a, *b).map(Number)),
        _ => None,
    };
    result
        .ok_or_else(|| format!("'{symbol}' cannot be used with {} and {}", describe(&left), describe(&right)))
}

fn compare<T: PartialOrd>(symbol: &str, a: T, b: T) -> Option<Value> {
    Some(Value::Bool(match symbol {
        "<" => a < b,
        "<=" => a <= b,
        ">" => a > b,
        ">=" => a >= b,
        _ => return None,
    }))
}

fn arithmetic(symbol: &str, a: f64, b: f64) -> Option<f64> {
    Some(match symbol {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "%" => a % b,
        "**" => a.powf(b),
        "&" => (a as i64 & b as i64) as f64,
        "|" => (a as i64 | b as i64) as f64,
        "^" => (a as i64 ^ b as i64) as f64,
        "<<" => (a as u64).unbounded_shl(b as u32) as f64,
        ">>" => (a as u64).unbounded_shr(b as u32) as f64,
        _ => return None,
    })
}
