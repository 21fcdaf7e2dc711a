//! The values that an expression computes with. They are immutable and cheap to clone.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use jiff::Zoned;
use jiff::tz::TimeZone;
use serde_json::Value as Json;

use super::sprig::Version;
use super::{Result, fail};
use crate::duration::format_nanos;
use crate::gofmt::{excerpt, float_text, layout};
use crate::schema::{self, Shape};

/// What one value is taken to occupy, apart from its text.
pub(super) const VALUE_BYTES: usize = 32;

pub(super) type Fields = BTreeMap<Arc<str>, Value>;

#[derive(Debug, Clone, Default)]
pub(super) enum Value {
    #[default]
    Nil,
    Bool(bool),
    Int(i64),
    /// What sprig's arithmetic gives. A few functions tell it from a plain integer.
    Int64(i64),
    Float(f64),
    Text(Arc<str>),
    List(Arc<Measured<Vec<Value>>>),
    Map(Arc<Measured<Fields>>),
    Time(Arc<Zoned>),
    /// In nanoseconds.
    Duration(i64),
    Zone(TimeZone),
    /// A month or a weekday: a number that prints as its name.
    Named(i8, &'static str),
    Version(Arc<Version>),
}

/// What a collection is in Go, where that shows.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Form {
    Plain,
    /// An empty list that JSON has as `null`.
    Null,
    /// A struct, which is this record of the schema.
    Record(&'static str),
}

/// A collection that knows how much there is to walk. Shared parts count each time they occur,
/// or doubling a list forty times would be cheap to build and endless to print.
#[derive(Debug)]
pub(super) struct Measured<T> {
    items: T,
    bytes: usize,
    depth: usize,
    form: Form,
}

impl<T> Deref for Measured<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.items
    }
}

impl Measured<Fields> {
    /// `None` if there is no such key. A struct has all its fields, whether they are set or not.
    pub fn field(&self, key: &str) -> Option<Value> {
        let Form::Record(record) = self.form else { return self.get(key).cloned() };
        let (name, shape) = schema::go_field(record, key)?;
        Some(match (self.get(name).cloned(), shape) {
            (Some(value), Shape::Record(inner)) => value.into_record(inner),
            (Some(value), _) => value,
            (None, Shape::Text) => "".into(),
            (None, Shape::Bool) => false.into(),
            (None, _) => Value::Nil,
        })
    }
}

fn measure<'v>(values: impl Iterator<Item = &'v Value>) -> (usize, usize) {
    values.fold((VALUE_BYTES, 1), |(bytes, depth), value| {
        (bytes.saturating_add(value.bytes()), depth.max(value.depth() + 1))
    })
}

impl Value {
    pub fn bytes(&self) -> usize {
        match self {
            Value::Text(text) => VALUE_BYTES + text.len(),
            Value::List(list) => list.bytes,
            Value::Map(map) => map.bytes,
            _ => VALUE_BYTES,
        }
    }

    pub fn depth(&self) -> usize {
        match self {
            Value::List(list) => list.depth,
            Value::Map(map) => map.depth,
            _ => 0,
        }
    }

    /// The name that `type()` gives.
    pub fn kind(&self) -> &'static str {
        match self {
            Value::Nil => "nil",
            Value::Bool(_) => "bool",
            Value::Int(_) | Value::Int64(_) | Value::Named(..) => "int",
            Value::Float(_) => "float",
            Value::Text(_) => "string",
            Value::List(_) => "array",
            Value::Map(_) => "map",
            Value::Time(_) => "time.Time",
            Value::Duration(_) => "time.Duration",
            Value::Zone(_) => "time.Location",
            Value::Version(_) => "semver.Version",
        }
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Value::Nil)
    }

    pub fn condition(&self) -> Result<bool> {
        match self {
            Value::Bool(flag) => Ok(*flag),
            other => fail(format!("expected true or false, got {}", other.describe())),
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_int(&self) -> Option<i64> {
        match self {
            Value::Int(int) | Value::Int64(int) => Some(*int),
            Value::Named(number, _) => Some(i64::from(*number)),
            _ => None,
        }
    }

    /// Also takes a float, and drops its fraction: every number that comes from JSON is one.
    pub fn as_index(&self) -> Option<i64> {
        if let Value::Float(float) = self { Some(*float as i64) } else { self.as_int() }
    }

    pub fn as_float(&self) -> Option<f64> {
        if let Value::Float(float) = self { Some(*float) } else { self.as_int().map(|int| int as f64) }
    }

    /// Maps have text keys, so a number or a bool stands for its text.
    pub fn to_key(&self) -> Arc<str> {
        if let Value::Text(text) = self { text.clone() } else { self.to_string().into() }
    }

    /// For an error message. It names only the type, since the value may be a secret.
    pub fn describe(&self) -> String {
        match self.kind() {
            "nil" => "nil".to_owned(),
            kind @ ("int" | "array") => format!("an {kind}"),
            kind => format!("a {kind}"),
        }
    }

    /// `self[key]`. A missing key is nil, and an index out of range is an error.
    pub fn member(&self, key: &Value) -> Result<Value> {
        match (self, key.as_index()) {
            (Value::Map(map), _) => Ok(map.field(&key.to_key()).unwrap_or_default()),
            (Value::List(list), Some(index)) => match position(index, list.len()) {
                Some(position) => Ok(list[position].clone()),
                None => fail(format!("index {index} is out of range for an array of length {}", list.len())),
            },
            _ => fail(format!("cannot fetch {} from {}", excerpt(&key.to_string()), self.describe())),
        }
    }

    /// Some of Go's functions give no list at all where they have no items.
    pub fn null_if_empty(self) -> Value {
        match &self {
            Value::List(list) if list.is_empty() => {
                Value::List(Arc::new(Measured { items: Vec::new(), form: Form::Null, ..**list }))
            }
            _ => self,
        }
    }

    /// Lets a map that is a `record` of the schema be read by the names that its fields have in Go.
    pub fn into_record(self, record: &'static str) -> Value {
        match &self {
            Value::Map(map) => Value::Map(Arc::new(Measured {
                items: map.items.clone(),
                form: Form::Record(record),
                ..**map
            })),
            _ => self,
        }
    }

    /// Go's `DeepEqual`, to which numbers of two types differ.
    pub fn is_identical(&self, other: &Value) -> bool {
        match (self, other) {
            (Value::List(a), Value::List(b)) => {
                a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| a.is_identical(b))
            }
            (Value::Map(a), Value::Map(b)) => {
                a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| a.is_identical(b))
            }
            _ => std::mem::discriminant(self) == std::mem::discriminant(other) && self == other,
        }
    }

    /// With `floats`, every number becomes a float, as when Go decodes JSON.
    pub fn from_json(json: Json, floats: bool) -> Value {
        match json {
            Json::Null => Value::Nil,
            Json::Bool(flag) => flag.into(),
            Json::Number(number) => match number.as_i64() {
                Some(int) if !floats => int.into(),
                _ => number.as_f64().into(),
            },
            Json::String(text) => text.into(),
            Json::Array(items) => items.into_iter().map(|item| Value::from_json(item, floats)).collect(),
            Json::Object(fields) => {
                let fields =
                    fields.into_iter().map(|(key, value)| (key.into(), Value::from_json(value, floats)));
                fields.collect::<Fields>().into()
            }
        }
    }

    pub fn to_json(&self) -> Result<Json> {
        const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;
        Ok(match self {
            Value::Nil => Json::Null,
            Value::Bool(flag) => (*flag).into(),
            Value::Int(int) | Value::Int64(int) | Value::Duration(int) => (*int).into(),
            Value::Named(number, _) => (*number).into(),
            Value::Float(float) if !float.is_finite() => return fail(format!("{self} is not a JSON number")),
            Value::Float(float) if *float == 0.0 && float.is_sign_negative() => (*float).into(),
            Value::Float(float) if float.fract() == 0.0 && float.abs() < EXACT_INTEGERS => {
                (*float as i64).into()
            }
            Value::Float(float) => (*float).into(),
            Value::Text(_) | Value::Version(_) => self.to_string().into(),
            Value::Zone(_) => Json::Object(Default::default()),
            Value::Time(time) => layout::format(time, layout::RFC3339_NANO).into(),
            Value::List(list) if list.form == Form::Null => Json::Null,
            Value::List(list) => list.iter().map(Value::to_json).collect::<Result<_>>()?,
            Value::Map(map) => {
                map.iter().map(|(key, value)| Ok((&**key, value.to_json()?))).collect::<Result<_>>()?
            }
        })
    }
}

/// Where `index` points, counting from the end if it is negative.
pub(super) fn position(index: i64, length: usize) -> Option<usize> {
    let index = if index < 0 { index + length as i64 } else { index };
    usize::try_from(index).ok().filter(|index| *index < length)
}

/// Numbers are equal across types, and nothing else is.
impl PartialEq for Value {
    fn eq(&self, other: &Value) -> bool {
        match (self, other) {
            (Value::Nil, Value::Nil) => true,
            (Value::Bool(a), Value::Bool(b)) => a == b,
            (Value::Int(a) | Value::Int64(a), Value::Int(b) | Value::Int64(b))
            | (Value::Duration(a), Value::Duration(b)) => a == b,
            (Value::Nil, Value::List(list)) | (Value::List(list), Value::Nil) => list.form == Form::Null,
            (Value::Version(a), Value::Version(b)) => a == b,
            (Value::Text(a), Value::Text(b)) => a == b,
            (Value::List(a), Value::List(b)) => a.items == b.items,
            (Value::Map(a), Value::Map(b)) => a.items == b.items,
            (Value::Time(a), Value::Time(b)) => a == b,
            (Value::Zone(a), Value::Zone(b)) => a == b,
            _ => self.as_float().is_some_and(|a| other.as_float() == Some(a)),
        }
    }
}

/// Go's `%v`.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gap = |index| if index == 0 { "" } else { " " };
        match self {
            Value::Nil => f.write_str("<nil>"),
            Value::Bool(flag) => write!(f, "{flag}"),
            Value::Int(int) | Value::Int64(int) => write!(f, "{int}"),
            Value::Version(version) => version.fmt(f),
            Value::Float(float) => f.write_str(&float_text(*float)),
            Value::Text(text) => f.write_str(text),
            Value::Named(_, name) => f.write_str(name),
            Value::Time(time) => {
                f.write_str(&layout::format(time, "2006-01-02 15:04:05.999999999 -0700 MST"))
            }
            Value::Duration(nanos) => f.write_str(&format_nanos(*nanos)),
            Value::Zone(zone) => f.write_str(zone.iana_name().unwrap_or("")),
            Value::List(list) => {
                f.write_str("[")?;
                list.iter().enumerate().try_for_each(|(index, item)| write!(f, "{}{item}", gap(index)))?;
                f.write_str("]")
            }
            Value::Map(map) => {
                f.write_str("map[")?;
                map.iter()
                    .enumerate()
                    .try_for_each(|(index, (key, value))| write!(f, "{}{key}:{value}", gap(index)))?;
                f.write_str("]")
            }
        }
    }
}

macro_rules! conversions {
    ($($source:ty => |$name:ident| $value:expr;)*) => {$(
        impl From<$source> for Value {
            fn from($name: $source) -> Value {
                $value
            }
        }
    )*};
}

conversions! {
    bool => |flag| Value::Bool(flag);
    i64 => |int| Value::Int(int);
    usize => |count| Value::Int(count as i64);
    f64 => |float| Value::Float(float);
    &str => |text| Value::Text(text.into());
    String => |text| Value::Text(text.into());
    Zoned => |time| Value::Time(Arc::new(time));
    &Value => |value| value.clone();
    &[Value] => |items| items.to_vec().into();
    Vec<Value> => |items| {
        let (bytes, depth) = measure(items.iter());
        Value::List(Arc::new(Measured { items, bytes, depth, form: Form::Plain }))
    };
    Fields => |items| {
        let (bytes, depth) = measure(items.values());
        let bytes = items.keys().fold(bytes, |bytes, key| bytes.saturating_add(VALUE_BYTES + key.len()));
        Value::Map(Arc::new(Measured { items, bytes, depth, form: Form::Plain }))
    };
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Value {
        value.map_or(Value::Nil, Into::into)
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Value {
        items.into_iter().map(Into::into).collect::<Vec<_>>().into()
    }
}
