//! `argo sync`: the sizes of semaphores, in the database or in a ConfigMap.
//!
//! As in Argo, the right to do something to a namespace's workflows is the right to do it to its sizes.

use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use tiphys_cluster::{Kind, found};

use crate::call::{Call, reply};
use crate::error::{Code, Error, Result, invalid};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Body {
    /// A protobuf enum, by name or by number.
    r#type: Value,
    cm_name: String,
    key: String,
    limit: i32,
}

struct Semaphore<'a> {
    call: &'a Call,
    /// `None` for the database.
    config_map: Option<String>,
    key: String,
    /// The size in the request's body.
    wanted: i32,
}

impl<'a> Semaphore<'a> {
    fn named_by(call: &'a Call) -> Result<Self> {
        let body: Body = call.json()?;
        let kind = call.params.get("type").map_or(body.r#type, Value::from);
        let config_map = call.params.get("cmName").map_or(body.cm_name, Into::into);
        let config_map = match kind {
            _ if kind == "DATABASE" || kind == "1" || kind == 1 => None,
            _ if config_map.is_empty() => return Err(invalid("give a cmName, or the type DATABASE".into())),
            _ => Some(config_map),
        };
        let key = if call.name.is_empty() { body.key } else { call.name.clone() };
        if key.is_empty() || key.len() > 253 || key.contains(char::is_control) {
            return Err(invalid("the key must be 1 to 253 printable characters".into()));
        }
        Ok(Self { call, config_map, key, wanted: body.limit })
    }

    async fn size(&self) -> Result<Option<u32>> {
        let Self { call, key, .. } = self;
        let Some(name) = &self.config_map else {
            let size = call.api.store.semaphores().size(&call.namespace, key).await?;
            return Ok(size.map(|size| size.try_into().unwrap_or(u32::MAX)));
        };
        let map = found(call.objects.get(Kind::ConfigMap, &call.namespace, name).await)?.unwrap_or_default();
        let size = map["data"][key].as_str().map(|text| text.trim().parse());
        size.transpose()
            .map_err(|_| invalid(format!("the key {key:?} of the ConfigMap {name:?} is not a size")))
    }

    async fn set(&self, size: Option<u32>) -> Result<()> {
        let Self { call, key, .. } = self;
        let Some(name) = &self.config_map else {
            return Ok(call.api.store.semaphores().set_size(&call.namespace, key, size).await?);
        };
        let map = json!({"metadata": {"name": name}, "data": {key: size.map(|size| size.to_string())}});
        if found(call.objects.patch(Kind::ConfigMap, &call.namespace, name, &map).await)?.is_none()
            && size.is_some()
        {
            call.objects.create(Kind::ConfigMap, &call.namespace, &map).await?;
        }
        Ok(())
    }

    async fn resize(&self) -> Result<Response> {
        let size = u32::try_from(self.wanted).ok().filter(|size| *size > 0);
        let size = size.ok_or_else(|| invalid("the limit must be greater than zero".into()))?;
        self.set(Some(size)).await?;
        self.describe(size)
    }

    /// The type is a number, since the argo CLI cannot read its name.
    fn describe(&self, size: u32) -> Result<Response> {
        reply(json!({
            "type": u8::from(self.config_map.is_none()),
            "namespace": self.call.namespace,
            "cmName": self.config_map.as_deref().unwrap_or_default(),
            "key": self.key,
            "limit": size,
        }))
    }

    fn absent(&self) -> Error {
        Code::NotFound.because(format!("the semaphore {:?} has no size", self.key))
    }
}

pub async fn create(call: Call) -> Result<Response> {
    let semaphore = Semaphore::named_by(&call)?;
    if semaphore.size().await?.is_some() {
        return Err(
            Code::AlreadyExists.because(format!("the semaphore {:?} has a size already", semaphore.key))
        );
    }
    semaphore.resize().await
}

pub async fn get(call: Call) -> Result<Response> {
    let semaphore = Semaphore::named_by(&call)?;
    semaphore.describe(semaphore.size().await?.ok_or_else(|| semaphore.absent())?)
}

pub async fn update(call: Call) -> Result<Response> {
    let semaphore = Semaphore::named_by(&call)?;
    semaphore.size().await?.ok_or_else(|| semaphore.absent())?;
    semaphore.resize().await
}

pub async fn delete(call: Call) -> Result<Response> {
    let semaphore = Semaphore::named_by(&call)?;
    semaphore.size().await?.ok_or_else(|| semaphore.absent())?;
    semaphore.set(None).await?;
    reply(json!({}))
}
