//! Reading the fragments of Kubernetes' objects that stay JSON.

use serde_json::Value;

/// A list's items. What is missing, or is no list, has none.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
