//! The answer to a list: one page if the caller set a limit, and otherwise every item, as Argo gives.
//!
//! Hera and `argo template list` do not follow `continue`, so a page would look like the whole to them.

use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::stream::{self, StreamExt};
use serde_json::{Value, json};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::listing::Page;

/// `read` gives the page that follows a `continue`. Only one page is in memory at a time.
pub(super) async fn reply<F>(call: Call, read: fn(Arc<Call>, Option<String>) -> F) -> Result<Response>
where
    F: Future<Output = Result<Page<Value>>> + Send + 'static,
{
    let call = Arc::new(call);
    let first = read(call.clone(), call.params.get("listOptions.continue").map(Into::into)).await?;
    let is_limited = call.params.value::<usize>("listOptions.limit")?.is_some_and(|limit| limit > 0);
    if is_limited || first.next.is_none() {
        return call.reply(super::list(first.items, first.next, &first.resource_version));
    }

    let mut envelope = json!({"metadata": {"resourceVersion": first.resource_version}});
    call.fields().apply(&mut envelope);
    let head = format!(r#"{{"metadata":{},"items":["#, envelope["metadata"]);
    let mut separator = "";
    let fields = call.fields();
    let mut render = move |items: Vec<Value>| {
        let mut page = json!({"items": items});
        fields.apply(&mut page);
        let items = page["items"].as_array().into_iter().flatten();
        items.map(|item| format!("{}{item}", std::mem::replace(&mut separator, ","))).collect::<String>()
    };
    let start = head + &render(first.items);
    // An error breaks the connection, so that a part is never taken for the whole.
    let rest = stream::try_unfold(first.next, move |after| {
        let page = after.map(|after| read(call.clone(), Some(after)));
        async move {
            let Some(page) = page else { return Ok::<_, Error>(None) };
            let Page { items, next, .. } = page.await?;
            Ok(Some((items, next)))
        }
    });
    let rest = rest.map(move |items| items.map(&mut render));
    let body = stream::iter([Ok(start)]).chain(rest).chain(stream::iter([Ok("]}".to_owned())]));
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(body)).into_response())
}
