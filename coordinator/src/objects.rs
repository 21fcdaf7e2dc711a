//! Reading Kubernetes objects, in which any field may be missing or of another type.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tiphys_cluster::{Kind, Preconditions};
use tiphys_lang::gofmt;
use tiphys_model::json::list;
use tiphys_model::{Time, labels};

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn text_map(value: &Value) -> BTreeMap<String, String> {
    let entries = value.as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect()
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

/// Whether it is a finished Workflow that has yet to be copied to Argo's archive.
pub fn awaits_archiving(object: &Value) -> bool {
    let own = &object["metadata"]["labels"];
    own[labels::COMPLETED] == "true" && own[labels::ARCHIVING_STATUS] == "Pending"
}

/// Spares an object that has changed since it was read.
pub fn as_read(object: &Value) -> Preconditions {
    let field = |name| object["metadata"][name].as_str().map(str::to_owned);
    Preconditions { uid: field("uid"), resource_version: field("resourceVersion") }
}
