//! Objects, and questions about callers, on Kubernetes.

use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Kubernetes;
use super::classify::UNAUTHORIZED;
use super::request::{JSON_PATCH, MERGE_PATCH, Request, Verb};
use super::watcher::{self, List, Member};
use crate::{
    Access, Count, Decision, Error, Kind, Objects, Page, Paging, Preconditions, Result, Selection, User,
    Watch,
};

impl Member for Value {
    fn resource_version(&self) -> Option<&str> {
        self["metadata"]["resourceVersion"].as_str()
    }
}

/// The items of a built-in kind's list come without their type, and `managedFields` is only bulk.
fn normalized(kind: Kind, mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.insert("apiVersion".into(), kind.api_version().into());
        fields.insert("kind".into(), kind.as_str().into());
        if let Some(Value::Object(metadata)) = fields.get_mut("metadata") {
            metadata.remove("managedFields");
        }
    }
    object
}

async fn ask_for_object(cluster: &Kubernetes, kind: Kind, request: Request) -> Result<Value> {
    Ok(normalized(kind, cluster.json(request).await?))
}

/// Posts a question about the holder of the token. `None` if Kubernetes does not know them.
async fn review(cluster: &Kubernetes, token: Option<&str>, request: Request) -> Result<Option<Value>> {
    let Some(caller) = token.and_then(|token| cluster.with_token(token)) else { return Ok(None) };
    match caller.json(request).await {
        Err(Error::Rejected(message)) if message == UNAUTHORIZED => Ok(None),
        answer => answer.map(Some),
    }
}

#[async_trait]
impl Objects for Kubernetes {
    async fn get(&self, kind: Kind, namespace: &str, name: &str) -> Result<Value> {
        ask_for_object(self, kind, Request::object(Verb::Get, kind, namespace, name)?).await
    }

    async fn list(&self, kind: Kind, selection: &Selection, paging: &Paging) -> Result<Page> {
        let page = watcher::page(self, kind, selection, paging, Paging::MAX_BYTES).await?;
        Ok(Page {
            items: page.items.into_iter().map(|item| normalized(kind, item)).collect(),
            next: page.metadata.next(),
            resource_version: page.metadata.resource_version,
        })
    }

    async fn count(&self, kind: Kind, namespace: Option<&str>) -> Result<Count> {
        let selection = Selection { namespace: namespace.map(Into::into), ..Selection::default() };
        let request = Request::selecting(Verb::List, kind, &selection)?.query("limit", 1).metadata_list();
        let page: List<IgnoredAny> = self.json(request).await?;
        let rest = if page.metadata.next().is_some() { page.metadata.remaining_item_count } else { Some(0) };
        let objects = rest.map(|rest| rest + page.items.len() as u64);
        Ok(Count { objects, resource_version: page.metadata.resource_version })
    }

    fn watch(&self, kind: Kind, selection: Selection) -> Watch<Value> {
        watcher::watch(self, kind, selection)
            .map(move |event| event.map(|object| normalized(kind, object)))
            .boxed()
    }

    async fn create(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value> {
        let request = Request::collection(Verb::Create, kind, namespace)?;
        ask_for_object(self, kind, request.body(&normalized(kind, object.clone()))).await
    }

    async fn dry_run(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value> {
        let request = Request::collection(Verb::Review, kind, namespace)?.query("dryRun", "All");
        ask_for_object(self, kind, request.body(&normalized(kind, object.clone()))).await
    }

    async fn replace(&self, kind: Kind, namespace: &str, object: &Value) -> Result<Value> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let request = Request::object(Verb::Update, kind, namespace, name)?;
        ask_for_object(self, kind, request.body(&normalized(kind, object.clone()))).await
    }

    async fn patch(&self, kind: Kind, namespace: &str, name: &str, patch: &Value) -> Result<Value> {
        ask_for_object(
            self,
            kind,
            Request::object(Verb::Patch, kind, namespace, name)?.patch(MERGE_PATCH, patch),
        )
        .await
    }

    async fn set_fields(&self, kind: Kind, namespace: &str, name: &str, fields: &Value) -> Result<Value> {
        // `add` also replaces. These paths have parents in any version, so a stale write is a conflict.
        let add = |parent: &str, (field, value)| json!({"op": "add", "path": format!("{parent}/{field}"), "value": value});
        let of_metadata =
            fields["metadata"].as_object().into_iter().flatten().map(|member| add("/metadata", member));
        let others = fields.as_object().into_iter().flatten().filter(|(field, _)| *field != "metadata");
        let operations = of_metadata.chain(others.map(|member| add("", member))).collect();
        ask_for_object(
            self,
            kind,
            Request::object(Verb::Patch, kind, namespace, name)?.patch(JSON_PATCH, &operations),
        )
        .await
    }

    async fn delete(&self, kind: Kind, namespace: &str, name: &str, only_if: &Preconditions) -> Result<()> {
        let options = json!({
            "propagationPolicy": "Background",
            "preconditions": {"uid": only_if.uid, "resourceVersion": only_if.resource_version},
        });
        let request = Request::object(Verb::Delete, kind, namespace, name)?;
        self.bytes(request.body(&options).metadata_only()).await.map(drop)
    }

    async fn authorize(&self, token: Option<&str>, access: &Access) -> Result<Decision> {
        let question = json!({"spec": {"resourceAttributes": {
            "verb": access.verb,
            "group": access.kind.group(),
            "resource": access.kind.plural(),
            "subresource": access.subresource,
            "namespace": if access.kind.is_namespaced() { access.namespace.as_ref() } else { None },
            "name": access.name,
        }}});
        let request = Request::new(Verb::Review, "authorization.k8s.io/v1", None, "selfsubjectaccessreviews");
        Ok(match review(self, token, request.body(&question)).await {
            Ok(None) => Decision::Unauthenticated,
            Ok(Some(answer)) if answer["status"]["allowed"] == true => Decision::Allowed,
            Ok(Some(answer)) => Decision::Forbidden(text(&answer["status"]["reason"])),
            // They may not even ask.
            Err(Error::Rejected(reason)) => Decision::Forbidden(reason),
            Err(error) => return Err(error),
        })
    }

    async fn identify(&self, token: Option<&str>) -> Result<Option<User>> {
        let request = Request::new(Verb::Review, "authentication.k8s.io/v1", None, "selfsubjectreviews");
        Ok(review(self, token, request.body(&json!({}))).await?.map(|answer| {
            let user = &answer["status"]["userInfo"];
            let groups = user["groups"].as_array().into_iter().flatten().map(text).collect();
            User { name: text(&user["username"]), groups }
        }))
    }

    fn as_caller(self: Arc<Self>, token: &str) -> Result<Arc<dyn Objects>> {
        Ok(Arc::new(self.with_token(token).ok_or_else(|| Error::Rejected(UNAUTHORIZED.into()))?))
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
