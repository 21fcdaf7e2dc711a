//! What the operators do. As in Go, integers wrap around.

use std::cmp::Ordering;
use std::ops::Range;

use super::context::Context;
use super::value::Value;
use super::{Result, fail, strings, time};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Unary {
    Not,
    Minus,
    Plus,
}

impl Unary {
    pub fn apply(self, operand: &Value) -> Result<Value> {
        Ok(match (self, operand) {
            (Unary::Not, _) => (!operand.condition()?).into(),
            (Unary::Minus, Value::Int(int)) => int.wrapping_neg().into(),
            (Unary::Minus, Value::Int64(int)) => Value::Int64(int.wrapping_neg()),
            (Unary::Minus, Value::Float(float)) => (-float).into(),
            (Unary::Minus, Value::Duration(nanos)) => Value::Duration(nanos.wrapping_neg()),
            (Unary::Plus, Value::Int(_) | Value::Int64(_) | Value::Float(_) | Value::Duration(_)) => {
                operand.clone()
            }
            _ => return fail(format!("a sign needs a number, not {}", operand.describe())),
        })
    }
}

/// The operators that always evaluate both sides.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Binary {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    Matches,
    Contains,
    StartsWith,
    EndsWith,
    Range,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Power,
}

const SPELLINGS: &[(&str, Binary)] = &[
    ("==", Binary::Equal),
    ("!=", Binary::NotEqual),
    ("<", Binary::Less),
    ("<=", Binary::LessOrEqual),
    (">", Binary::Greater),
    (">=", Binary::GreaterOrEqual),
    ("in", Binary::In),
    ("matches", Binary::Matches),
    ("contains", Binary::Contains),
    ("startsWith", Binary::StartsWith),
    ("endsWith", Binary::EndsWith),
    ("..", Binary::Range),
    ("+", Binary::Add),
    ("-", Binary::Subtract),
    ("*", Binary::Multiply),
    ("/", Binary::Divide),
    ("%", Binary::Remainder),
    ("**", Binary::Power),
    ("^", Binary::Power),
];

impl Binary {
    pub fn spelled(text: &str) -> Option<Binary> {
        SPELLINGS.iter().find(|(spelling, _)| *spelling == text).map(|(_, binary)| *binary)
    }

    pub fn precedence(self) -> u16 {
        match self {
            Binary::Power => 100,
            Binary::Multiply | Binary::Divide | Binary::Remainder => 60,
            Binary::Add | Binary::Subtract => 30,
            Binary::Range => 25,
            _ => 20,
        }
    }

    pub fn orders(self) -> bool {
        matches!(self, Binary::Less | Binary::LessOrEqual | Binary::Greater | Binary::GreaterOrEqual)
    }

    pub fn apply(self, cx: &mut Context<'_>, left: &Value, right: &Value) -> Result<Value> {
        cx.spend(match (self, right) {
            (Binary::Equal | Binary::NotEqual, _) => left.bytes().min(right.bytes()),
            (Binary::In, Value::Map(_)) => left.bytes(),
            _ => left.bytes().saturating_add(right.bytes()),
        })?;
        let result = match (self, left, right) {
            (Binary::Equal, ..) => Some((left == right).into()),
            (Binary::NotEqual, ..) => Some((left != right).into()),
            (Binary::In, _, Value::List(list)) => Some(list.contains(left).into()),
            (Binary::In, _, Value::Map(map)) => Some(map.contains_key(&left.to_key()).into()),
            (Binary::In, _, Value::Nil) => Some(false.into()),
            (Binary::Matches, Value::Text(text), Value::Text(pattern)) => {
                Some(cx.regex(pattern)?.is_match(text).into())
            }
            (Binary::Contains, Value::Text(text), Value::Text(part)) => Some(text.contains(&**part).into()),
            (Binary::StartsWith, Value::Text(text), Value::Text(part)) => {
                Some(text.starts_with(&**part).into())
            }
            (Binary::EndsWith, Value::Text(text), Value::Text(part)) => Some(text.ends_with(&**part).into()),
            (Binary::Matches | Binary::Contains | Binary::StartsWith | Binary::EndsWith, ..) => {
                (left.is_nil() || right.is_nil()).then_some(false.into())
            }
            (Binary::Range, ..) => match left.as_index().zip(right.as_index()) {
                Some((first, last)) => Some(cx.list(first..=last).and_then(|list| cx.keep(list))?),
                None => None,
            },
            (Binary::Remainder, Value::Int(_) | Value::Int64(_), Value::Int(0) | Value::Int64(0)) => {
                return fail("division by zero");
            }
            (Binary::Add, Value::Text(a), Value::Text(b)) => Some([&**a, &**b].concat().into()),
            _ if self.orders() => match compare(left, right) {
                Some(ordering) => Some(self.accepts(ordering).into()),
                // Two numbers without an order: one is NaN.
                None => left.as_float().and(right.as_float()).map(|_| false.into()),
            },
            _ => self.on_numbers(left, right).or_else(|| self.on_times(left, right)),
        };
        result.map_or_else(|| self.mismatch(left, right), Ok)
    }

    /// Argo checks types before it evaluates. Where it knows both, it refuses to compare two that can
    /// never be equal.
    pub fn check_types(self, left: &Value, right: &Value) -> Result<()> {
        let other = match (self, right) {
            (Binary::Equal | Binary::NotEqual, _) => right,
            (Binary::In, Value::List(list))
                if list.windows(2).all(|pair| pair[0].kind() == pair[1].kind()) =>
            {
                list.first().unwrap_or(left)
            }
            _ => return Ok(()),
        };
        let are_numbers = left.as_float().and(other.as_float()).is_some();
        if left.kind() == other.kind() || are_numbers || left.is_nil() || other.is_nil() {
            Ok(())
        } else {
            self.mismatch(left, other).map(drop)
        }
    }

    fn mismatch(self, left: &Value, right: &Value) -> Result<Value> {
        let spelling =
            SPELLINGS.iter().find(|(_, binary)| *binary == self).map_or("", |(spelling, _)| spelling);
        let mixed = |text: &Value, number: &Value| text.as_text().is_some() && number.as_float().is_some();
        let hint = if mixed(left, right) || mixed(right, left) {
            ": convert one with asInt, asFloat or string"
        } else {
            ""
        };
        fail(format!("`{spelling}` cannot be used with {} and {}{hint}", left.describe(), right.describe()))
    }

    fn accepts(self, ordering: Ordering) -> bool {
        match ordering {
            Ordering::Less => matches!(self, Binary::Less | Binary::LessOrEqual),
            Ordering::Equal => matches!(self, Binary::LessOrEqual | Binary::GreaterOrEqual),
            Ordering::Greater => matches!(self, Binary::Greater | Binary::GreaterOrEqual),
        }
    }

    fn on_numbers(self, left: &Value, right: &Value) -> Option<Value> {
        let (a, b) = (left.as_float()?, right.as_float()?);
        Some(match (self, left.as_int().zip(right.as_int())) {
            (Binary::Add, Some((a, b))) => a.wrapping_add(b).into(),
            (Binary::Subtract, Some((a, b))) => a.wrapping_sub(b).into(),
            (Binary::Multiply, Some((a, b))) => a.wrapping_mul(b).into(),
            (Binary::Remainder, Some((a, b))) if b != 0 => a.wrapping_rem(b).into(),
            (Binary::Add, None) => (a + b).into(),
            (Binary::Subtract, None) => (a - b).into(),
            (Binary::Multiply, None) => (a * b).into(),
            (Binary::Divide, _) => (a / b).into(),
            (Binary::Power, _) => power(a, b).into(),
            _ => return None,
        })
    }

    fn on_times(self, left: &Value, right: &Value) -> Option<Value> {
        use Value::{Duration, Float, Int, Int64, Time};
        Some(match (self, left, right) {
            (Binary::Add, Time(time), Duration(nanos)) | (Binary::Add, Duration(nanos), Time(time)) => {
                time::add(time, *nanos).into()
            }
            (Binary::Subtract, Time(time), Duration(nanos)) => time::add(time, nanos.wrapping_neg()).into(),
            (Binary::Subtract, Time(a), Time(b)) => time::between(b, a),
            (Binary::Add, Duration(a), Duration(b)) => Duration(a.wrapping_add(*b)),
            (Binary::Subtract, Duration(a), Duration(b)) => Duration(a.wrapping_sub(*b)),
            (Binary::Multiply, Duration(a), Int(b) | Int64(b))
            | (Binary::Multiply, Int(a) | Int64(a), Duration(b)) => Duration(a.wrapping_mul(*b)),
            (Binary::Multiply, Duration(a), Float(b)) | (Binary::Multiply, Float(b), Duration(a)) => {
                Float(*a as f64 * b)
            }
            _ => return None,
        })
    }
}

/// Go squares its way to a whole exponent, which rounds otherwise than the system's `pow`.
fn power(base: f64, exponent: f64) -> f64 {
    let (mut result, mut square, mut bits) = (1.0, base, exponent.abs() as u64);
    while bits > 0 {
        result *= if bits & 1 == 1 { square } else { 1.0 };
        (square, bits) = (square * square, bits >> 1);
    }
    match exponent {
        _ if exponent.fract() != 0.0 || !result.is_normal() => base.powf(exponent),
        ..0.0 => 1.0 / result,
        _ => result,
    }
}

/// `None` if the two cannot be ordered.
pub(super) fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::Int(a) | Value::Int64(a), Value::Int(b) | Value::Int64(b))
        | (Value::Duration(a), Value::Duration(b)) => Some(a.cmp(b)),
        (Value::Text(a), Value::Text(b)) => Some(a.cmp(b)),
        (Value::Time(a), Value::Time(b)) => Some(a.cmp(b)),
        _ => left.as_float()?.partial_cmp(&right.as_float()?),
    }
}

/// Sorts items by their keys, stably. `order` is `asc` or `desc`.
pub(super) fn sort(mut keyed: Vec<(Value, Value)>, order: &str) -> Result<Value> {
    // The standard sort may panic unless the order is total.
    if keyed.iter().any(|(key, _)| matches!(key, Value::Float(_))) {
        keyed.iter_mut().for_each(|(key, _)| *key = key.as_float().map_or(key.clone(), Value::Float));
    }
    if let Some([(a, _), (b, _)]) = keyed.windows(2).find(|pair| compare(&pair[0].0, &pair[1].0).is_none()) {
        return fail(format!("cannot order {} and {}", a.describe(), b.describe()));
    }
    let ascending = |a: &(Value, Value), b: &(Value, Value)| compare(&a.0, &b.0).unwrap_or(Ordering::Equal);
    match order {
        "asc" => keyed.sort_by(ascending),
        "desc" => keyed.sort_by(|a, b| ascending(b, a)),
        _ => return fail("the order must be asc or desc"),
    }
    Ok(keyed.into_iter().map(|(_, item)| item).collect())
}

/// `value[from:to]`. Negative bounds count from the end, and a string is cut by bytes.
pub(super) fn slice(value: &Value, from: i64, to: i64) -> Result<Value> {
    let range = |length| clamped(from, to, length);
    match value {
        Value::List(list) => Ok(list[range(list.len())].into()),
        Value::Text(text) => Ok(strings::from_bytes(&text.as_bytes()[range(text.len())]).into()),
        _ => fail(format!("cannot slice {}", value.describe())),
    }
}

pub(super) fn clamped(from: i64, to: i64, length: usize) -> Range<usize> {
    let clamp =
        |bound: i64| (if bound < 0 { bound + length as i64 } else { bound }).clamp(0, length as i64) as usize;
    clamp(from).min(clamp(to))..clamp(to)
}
