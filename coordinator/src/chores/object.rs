//! Reading Kubernetes objects, in which any field may be missing or of another type.

use serde_json::{Value, json};
use tiphys_cluster::{Kind, Preconditions};
use tiphys_lang::gofmt;
use tiphys_model::Time;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn time(value: &Value) -> Option<Time> {
    gofmt::parse_rfc3339(value.as_str()?)
}

/// The reference to the object's controlling owner, if that is of this kind.
pub fn controller(object: &Value, kind: Kind) -> Option<&Value> {
    let owners = list(&object["metadata"]["ownerReferences"]);
    owners.iter().find(|owner| owner["controller"] == true && owner["kind"] == kind.as_str())
}

/// An object's `ownerReferences`. `blockOwnerDeletion` is left out, since some clusters ask for more
/// rights to set it.
pub fn owned_by(kind: Kind, name: &str, uid: &str) -> Value {
    json!([{"apiVersion": kind.api_version(), "kind": kind.as_str(), "name": name, "uid": uid, "controller": true}])
}

/// Spares an object that has changed since it was read.
pub fn as_read(object: &Value) -> Preconditions {
    let field = |name| object["metadata"][name].as_str().map(str::to_owned);
    Preconditions { uid: field("uid"), resource_version: field("resourceVersion") }
}
