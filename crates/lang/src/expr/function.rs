//! The shape of a built-in function, and typed access to its arguments.

use std::ops::RangeInclusive;

use jiff::Zoned;

use super::context::Context;
use super::value::{Fields, Value};
use super::{ExprError, Result, fail, parsed};

/// As the end of an arity: any number of arguments.
pub(super) const MANY: usize = usize::MAX;

pub(super) type Body = fn(&mut Context<'_>, Args<'_>) -> Result<Value>;

#[derive(Debug)]
pub(super) struct Function {
    pub name: &'static str,
    /// A method's receiver is its first argument, and is not counted here.
    pub arity: RangeInclusive<usize>,
    body: Body,
    /// Only looks into a collection, so its cost does not depend on the collection's size.
    peeks: bool,
    /// Go calls sprig's functions by reflection, which takes nil for an empty string, map or number.
    pub is_sprig: bool,
}

pub(super) const fn function(name: &'static str, arity: RangeInclusive<usize>, body: Body) -> Function {
    Function { name, arity, body, peeks: false, is_sprig: false }
}

pub(super) const fn accessor(name: &'static str, arity: RangeInclusive<usize>, body: Body) -> Function {
    Function { name, arity, body, peeks: true, is_sprig: false }
}

pub(super) fn find(table: &'static [Function], name: &str) -> Option<&'static Function> {
    table.iter().find(|function| function.name == name)
}

pub(super) fn ok(value: impl Into<Value>) -> Result<Value> {
    Ok(value.into())
}

impl Function {
    pub const fn of_sprig(mut self) -> Self {
        self.is_sprig = true;
        self
    }

    pub fn call(&self, cx: &mut Context<'_>, arguments: &[Value]) -> Result<Value> {
        let peeks = self.peeks && arguments.first().is_some_and(|first| first.depth() > 0);
        arguments[usize::from(peeks)..].iter().try_for_each(|argument| cx.spend(argument.bytes()))?;
        match self.apply(cx, arguments) {
            Ok(value) if peeks => Ok(value),
            Ok(value) => cx.keep(value),
            Err(ExprError::Eval(message)) => fail(format!("{}: {message}", self.name)),
            Err(other) => Err(other),
        }
    }

    /// Pays for nothing, and leaves its name out of an error.
    pub fn apply(&self, cx: &mut Context<'_>, arguments: &[Value]) -> Result<Value> {
        parsed::or_call(self, arguments, || {
            (self.body)(cx, Args { all: arguments, takes_nil: self.is_sprig })
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Args<'a> {
    pub all: &'a [Value],
    takes_nil: bool,
}

impl<'a> Args<'a> {
    pub fn of(all: &'a [Value]) -> Self {
        Self { all, takes_nil: false }
    }

    /// `empty` if the argument is a nil that stands for it.
    fn otherwise<T>(self, index: usize, empty: T, wanted: &str) -> Result<T> {
        if self.takes_nil && self.at(index).is_nil() { Ok(empty) } else { self.wrong(index, wanted) }
    }

    /// Nil if the argument was left out.
    pub fn at(self, index: usize) -> &'a Value {
        self.all.get(index).unwrap_or(const { &Value::Nil })
    }

    pub fn from(self, index: usize) -> &'a [Value] {
        self.all.get(index..).unwrap_or_default()
    }

    pub fn has(self, index: usize) -> bool {
        index < self.all.len()
    }

    pub fn wrong<T>(self, index: usize, wanted: &str) -> Result<T> {
        fail(format!("expected {wanted}, got {}", self.at(index).describe()))
    }

    pub fn text(self, index: usize) -> Result<&'a str> {
        self.at(index).as_text().map_or_else(|| self.otherwise(index, "", "a string"), Ok)
    }

    pub fn text_or(self, index: usize, default: &'a str) -> Result<&'a str> {
        if self.has(index) { self.text(index) } else { Ok(default) }
    }

    pub fn int(self, index: usize) -> Result<i64> {
        self.at(index).as_index().map_or_else(|| self.otherwise(index, 0, "a number"), Ok)
    }

    pub fn count(self, index: usize) -> Result<usize> {
        usize::try_from(self.int(index)?).or_else(|_| fail("the count is negative"))
    }

    /// A count that may be left out or negative, which Go takes for "all".
    pub fn limit(self, index: usize) -> Result<usize> {
        Ok(if self.has(index) { usize::try_from(self.int(index)?).unwrap_or(usize::MAX) } else { usize::MAX })
    }

    pub fn float(self, index: usize) -> Result<f64> {
        self.at(index).as_float().map_or_else(|| self.wrong(index, "a number"), Ok)
    }

    pub fn list(self, index: usize) -> Result<&'a [Value]> {
        if let Value::List(list) = self.at(index) { Ok(list) } else { self.wrong(index, "an array") }
    }

    pub fn map(self, index: usize) -> Result<&'a Fields> {
        static EMPTY: Fields = Fields::new();
        if let Value::Map(map) = self.at(index) { Ok(map) } else { self.otherwise(index, &EMPTY, "a map") }
    }

    pub fn time(self, index: usize) -> Result<&'a Zoned> {
        if let Value::Time(time) = self.at(index) { Ok(time) } else { self.wrong(index, "a time") }
    }

    /// In nanoseconds, which is also how Go reads a plain integer here.
    pub fn duration(self, index: usize) -> Result<i64> {
        match self.at(index) {
            Value::Duration(nanos) | Value::Int(nanos) | Value::Int64(nanos) => Ok(*nanos),
            _ => self.wrong(index, "a duration"),
        }
    }

    /// Every argument, through one of the accessors above.
    pub fn each<T>(self, get: impl Fn(Self, usize) -> Result<T>) -> Result<Vec<T>> {
        (0..self.all.len()).map(|index| get(self, index)).collect()
    }
}
