//! The answer to a list: one page if the caller set a limit, and otherwise every item, as Argo gives.
//!
//! Hera and `argo template list` do not follow `continue`, so a page would look like the whole to them.
//! Either is made a batch at a time, as fast as its client reads.

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::stream::{self, StreamExt, TryStreamExt};
use serde_json::{Value, json};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::listing::{BATCH_BYTES, Item, Listing};
use crate::subject::outline;

/// Of Workflows that the cache has dropped.
const READS_AT_ONCE: usize = 8;

pub(super) trait Source: Send + 'static {
    /// The next items as JSON, with these of their fields. `None` at the end.
    fn items(
        &mut self,
        call: &Call,
        fields: &Fields,
    ) -> impl Future<Output = Result<Option<Vec<Bytes>>>> + Send;

    /// The list's `resourceVersion` and `continue`, once its items have been read.
    fn end(&self) -> (&str, Option<String>);
}

impl Source for Listing {
    async fn items(&mut self, call: &Call, fields: &Fields) -> Result<Option<Vec<Bytes>>> {
        let Some(batch) = self.batch(call).await? else { return Ok(None) };
        let rendered = batch.into_iter().map(|item| render(call, item, fields)).collect::<Vec<_>>();
        let items: Vec<_> = stream::iter(rendered).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(Some(items.into_iter().flatten().collect()))
    }

    fn end(&self) -> (&str, Option<String>) {
        (&self.resource_version, self.next_page())
    }
}

async fn render(call: &Call, item: Item, fields: &Fields) -> Result<Option<Bytes>> {
    Ok(match item {
        Item::Live(entry) => call.api.mirror.body(&entry).await?.map(|body| call.api.trim(body, fields)),
        Item::Archived(run) => Some(call.api.render(outline(&run), fields)),
    })
}

struct Answer<S> {
    call: Call,
    source: S,
    /// `None` if the caller wants no items.
    fields: Option<Fields>,
    has_items: bool,
    is_whole: bool,
}

pub(super) async fn reply(call: Call, source: impl Source) -> Result<Response> {
    let fields = call.fields().below("items");
    let mut answer = Answer { call, source, fields, has_items: false, is_whole: false };
    let first = answer.advance().await?;
    let body = if answer.is_whole {
        Body::from(first.concat())
    } else {
        // An error breaks the connection, so that a part is never taken for the whole.
        let rest = stream::try_unfold(answer, |mut answer| async {
            if answer.is_whole {
                return Ok::<_, Error>(None);
            }
            let _turn = answer.call.turn().await;
            Ok(Some((stream::iter(answer.advance().await?).map(Ok::<_, Error>), answer)))
        });
        Body::from_stream(stream::iter(first).map(Ok).chain(rest.try_flatten()))
    };
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

impl<S: Source> Answer<S> {
    /// The next part of the text.
    async fn advance(&mut self) -> Result<Vec<Bytes>> {
        let (mut parts, mut bytes, all) = (Vec::new(), 0, Fields::default());
        while bytes < BATCH_BYTES && !self.is_whole {
            match self.source.items(&self.call, self.fields.as_ref().unwrap_or(&all)).await? {
                Some(_) if self.fields.is_none() => {}
                Some(items) => {
                    for item in items {
                        let before =
                            if std::mem::replace(&mut self.has_items, true) { "," } else { r#"{"items":["# };
                        bytes += item.len();
                        parts.extend([before.into(), item]);
                    }
                }
                None => {
                    parts.push(self.ending().into());
                    self.is_whole = true;
                }
            }
        }
        Ok(self.call.api.outbox.join(parts))
    }

    fn ending(&self) -> String {
        let (version, next) = self.source.end();
        let mut list = json!({"metadata": {"resourceVersion": version}});
        if let Some(next) = next {
            list["metadata"]["continue"] = next.into();
        }
        if !self.has_items {
            // As Go writes an empty list.
            list["items"] = Value::Null;
        }
        self.call.fields().apply(&mut list);
        match list.get("metadata") {
            _ if !self.has_items => list.to_string(),
            Some(metadata) => format!(r#"],"metadata":{metadata}}}"#),
            None => "]}".into(),
        }
    }
}
