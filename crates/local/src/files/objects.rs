//! [`Objects`] on files.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Map, Value};
use tiphys_cluster::{
    Access, Count, Decision, Error, Kind, Objects, Page, Paging, Preconditions, Result, Selection, User,
    Watch,
};

use super::selector::Selector;
use super::{Files, Key, blocking, metadata, watcher};
use crate::text;

/// The metadata that a client cannot change.
const SERVERS_FIELDS: [&str; 8] = [
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

fn page(files: &Files, kind: Kind, selection: &Selection, paging: &Paging) -> Result<Page> {
    let selector = Selector::parse(selection)?;
    let after = paging.after.as_ref().and_then(|after| after.split_once('/'));
    let mut page = Page { resource_version: files.version()?.to_string(), ..Page::default() };
    let mut keys = files.keys(kind, selection.namespace.as_deref())?.into_iter();
    while let Some(key) = keys.next() {
        if after.is_some_and(|after| (key.namespace.as_str(), key.name.as_str()) <= after) {
            continue;
        }
        page.items.extend(files.find(&key)?.filter(|object| selector.matches(object)));
        if paging.limit.is_some_and(|limit| limit > 0 && page.items.len() == limit as usize) {
            page.next = keys.next().map(|_| format!("{}/{}", key.namespace, key.name));
            break;
        }
    }
    Ok(page)
}

/// A client's write, guarded by the UID and version that its body names.
fn edit(files: &Files, key: &Key, body: &Value, apply: fn(&mut Value, &Value)) -> Result<Value> {
    let named = |field| Some(text(&body["metadata"][field]).to_owned()).filter(|text| !text.is_empty());
    files.update(key, |object| {
        key.check(object, &Preconditions { uid: named("uid"), resource_version: named("resourceVersion") })?;
        let before = object["metadata"].clone();
        apply(object, body);
        let fields = metadata(object)?;
        fields.remove("managedFields");
        for field in SERVERS_FIELDS {
            match before.get(field) {
                Some(value) => fields.insert(field.into(), value.clone()),
                None => fields.remove(field),
            };
        }
        object["apiVersion"] = key.kind.api_version().into();
        object["kind"] = key.kind.as_str().into();
        Ok(())
    })
}

fn set_fields(object: &mut Value, fields: &Value) {
    for (field, value) in fields.as_object().into_iter().flatten() {
        match value.as_object() {
            Some(members) if field == "metadata" => {
                members.iter().for_each(|(member, value)| object[field][member] = value.clone())
            }
            _ => object[field] = value.clone(),
        }
    }
}

/// RFC 7386.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return target.clone_from(patch) };
    let mut fields = match target.take() {
        Value::Object(fields) => fields,
        _ => Map::new(),
    };
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(Value::Null), change);
        }
    }
    *target = fields.into();
}

#[async_trait]
impl Objects for Files {
    async fn get(&self, kind: Kind, namespace: &str, name: &str) -> Result<Value> {
        // Kubernetes does not judge the name in a read either.
        let key = Key::new(kind, namespace, name).map_err(|error| Error::NotFound(error.to_string()))?;
        let files = self.clone();
        blocking(move || files.read(&key)).await
    }

    async fn list(&self, kind: Kind, selection: &Selection, paging: &Paging) -> Result<Page> {
        let (files, selection, paging) = (self.clone(), selection.clone(), paging.clone());
        blocking(move || page(&files, kind, &selection, &paging)).await
    }

    async fn count(&self, kind: Kind, namespace: Option<&str>) -> Result<Count> {
        let (files, namespace) = (self.clone(), namespace.map(str::to_owned));
        blocking(move || {
            let objects = Some(files.keys(kind, namespace.as_deref())?.len() as u64);
            Ok(Count { objects, resource_version: files.version()?.to_string() })
        })
        .await
    }

    fn watch(&self, kind: Kind, selection: Selection) -> Watch<Value> {
        watcher::watch(self, kind, selection)
    }

    async fn create(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value> {
        let (files, namespace, object) = (self.clone(), namespace.to_owned(), object.clone());
        blocking(move || files.insert(kind, &namespace, object, false)).await
    }

    async fn dry_run(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value> {
        let (files, namespace, object) = (self.clone(), namespace.to_owned(), object.clone());
        blocking(move || files.insert(kind, &namespace, object, true)).await
    }

    async fn replace(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value> {
        let key = Key::new(kind, namespace, text(&object["metadata"]["name"]))?;
        let (files, object) = (self.clone(), object.clone());
        blocking(move || edit(&files, &key, &object, Value::clone_from)).await
    }

    async fn patch(&self, kind: Kind, namespace: &str, name: &str, patch: &Value) -> Result<Value> {
        let (files, key, patch) = (self.clone(), Key::new(kind, namespace, name)?, patch.clone());
        blocking(move || edit(&files, &key, &patch, merge)).await
    }

    async fn set_fields(&self, kind: Kind, namespace: &str, name: &str, fields: &Value) -> Result<Value> {
        let (files, key, fields) = (self.clone(), Key::new(kind, namespace, name)?, fields.clone());
        blocking(move || edit(&files, &key, &fields, set_fields)).await
    }

    async fn delete(&self, kind: Kind, namespace: &str, name: &str, only_if: &Preconditions) -> Result<()> {
        let (files, key, only_if) = (self.clone(), Key::new(kind, namespace, name)?, only_if.clone());
        blocking(move || files.remove(&key, &only_if, None)).await
    }

    /// Files know no token. The API of `tiphys run` checks one of its own.
    async fn authorize(&self, _: Option<&str>, _: &Access) -> Result<Decision> {
        Ok(Decision::Unauthenticated)
    }

    async fn identify(&self, _: Option<&str>) -> Result<Option<User>> {
        Ok(None)
    }

    fn as_caller(self: Arc<Self>, _: &str) -> Result<Arc<dyn Objects>> {
        Err(Error::Rejected("Unauthorized".into()))
    }
}
