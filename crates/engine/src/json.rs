//! Reading and editing the fragments of a manifest that stay JSON.

use serde_json::Value;
pub use tiphys_model::json::list;

use crate::Error;
use crate::error::Result;

/// Go cannot tell an empty text or list from a missing one, and Argo's fallbacks rely on that.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Bool(_) | Value::Number(_) | Value::Object(_) => true,
    }
}

/// Removes a field. Null if it is missing.
pub fn take(object: &mut Value, field: &str) -> Value {
    object.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default()
}

pub fn take_list(object: &mut Value, field: &str) -> Vec<Value> {
    into_list(take(object, field))
}

pub fn into_list(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { Vec::new() }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Adds to a list that may not exist yet, and leaves no empty one behind.
pub fn append(object: &mut Value, field: &str, more: impl IntoIterator<Item = Value>) {
    let mut items = take_list(object, field);
    items.extend(more);
    if !items.is_empty()
        && let Some(fields) = object.as_object_mut()
    {
        fields.insert(field.into(), items.into());
    }
}

/// A whole number that a tag may have given as text.
pub fn integer(value: &Value, field: &str) -> Result<Option<i64>> {
    if value.is_null() {
        return Ok(None);
    }
    let number = value.as_i64().or_else(|| value.as_str()?.trim().parse().ok());
    number.map(Some).ok_or_else(|| Error::Invalid(format!("{field}: {value} is not a whole number")))
}

/// Numbers and booleans are text wherever Argo expects text.
pub fn into_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
