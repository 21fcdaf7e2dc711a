//! Reading ConfigMaps whose names come from a workflow.

use serde_json::Value;
use tiphys_cluster::{Error, Kind, Objects, Result, found};
use tiphys_model::names::is_object_name;
use tiphys_model::{Answer, labels};

pub async fn parameter(objects: &dyn Objects, namespace: &str, name: &str, key: &str) -> Result<Answer> {
    let Some(map) = get(objects, namespace, name).await? else { return Ok(Answer::Parameter(None)) };
    if !has_type(&map, "Parameter") {
        let label = labels::CONFIGMAP_TYPE;
        return Err(Error::Rejected(format!(
            "ConfigMap '{name}' needs to have the label {label}: Parameter to load parameters"
        )));
    }
    Ok(Answer::Parameter(map["data"][key].as_str().map(Into::into)))
}

pub async fn get(objects: &dyn Objects, namespace: &str, name: &str) -> Result<Option<Value>> {
    // The name may come from a step's output. A read that fails is tried for ever, so refuse it here.
    if !is_object_name(name) {
        return Err(Error::Rejected(format!("{name:?} is not a valid name for a ConfigMap")));
    }
    found(objects.get(Kind::ConfigMap, namespace, name).await)
}

pub fn has_type(map: &Value, kind: &str) -> bool {
    map["metadata"]["labels"][labels::CONFIGMAP_TYPE] == kind
}
