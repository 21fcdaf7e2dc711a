//! The executor's routes. An attempt's token opens that attempt's parcels and progress, while it runs.

use axum::extract::Request;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tiphys_cluster::Kind;
use tiphys_engine::names;
use tiphys_engine::pod::verify_token;
use tiphys_model::exec::{Direction, MAX_PARCEL_BYTES, MAX_WAITING_BYTES, claimed_attempt, parse_progress};
use tiphys_model::pod::Attempt;
use tiphys_model::{Node, labels};

use crate::Api;
use crate::auth::{bad_token, bearer};
use crate::call::read_body;
use crate::error::{Code, Error, Result};

/// The bytes of uploads that may be in memory at once. The rest wait their turn.
pub const UPLOAD_BUDGET: usize = 2 * MAX_PARCEL_BYTES;

/// Room for two 32-bit numbers.
const MAX_PROGRESS_BYTES: usize = 32;

async fn admit(api: &Api, headers: &HeaderMap) -> Result<(Attempt, Node)> {
    let token = bearer(headers)?;
    let attempt = claimed_attempt(token).ok_or_else(bad_token)?;
    let spec = api.store.run_spec(attempt.run).await?.ok_or_else(bad_token)?;
    verify_token(&spec.settings.secret, token).ok_or_else(bad_token)?;
    let node = api.store.node(attempt.run, &attempt.path).await?;
    let node = node.filter(|node| attempt.generation == spec.generation && is_under_way(node, &attempt));
    Ok((attempt, node.ok_or_else(over)?))
}

fn over() -> Error {
    Code::Gone.because("this attempt is over")
}

/// Puts a step's progress on its pod, where its worker is watching. The pod needs no rights for that.
pub async fn progress(api: &Api, request: Request) -> Result<Response> {
    let (attempt, node) = admit(api, request.headers()).await?;
    let body = read_body(request.into_body(), MAX_PROGRESS_BYTES).await?;
    let (done, total) = parse_progress(&String::from_utf8_lossy(&body))
        .ok_or_else(|| Code::Invalid.because("progress is written DONE/TOTAL"))?;
    annotate(api, &attempt, &node, labels::PROGRESS, Some(format!("{done}/{total}"))).await
}

/// The same for the outage that its executor is waiting out. No text says that it is over.
pub async fn waiting(api: &Api, request: Request) -> Result<Response> {
    let (attempt, node) = admit(api, request.headers()).await?;
    let body = read_body(request.into_body(), MAX_WAITING_BYTES).await?;
    // It is shown in terminals.
    let line = String::from_utf8_lossy(&body).replace(char::is_control, " ");
    annotate(api, &attempt, &node, labels::WAITING, Some(line).filter(|line| !line.is_empty())).await
}

async fn annotate(
    api: &Api,
    attempt: &Attempt,
    node: &Node,
    key: &str,
    value: Option<String>,
) -> Result<Response> {
    let run = api.store.run(attempt.run).await?.ok_or_else(over)?;
    let program = api.program(&run).await?.ok_or_else(over)?;
    let name = names::pod_name(&program, node).ok_or_else(over)?;
    let uid = node.pod().and_then(|pod| pod.uid.as_deref()).ok_or_else(over)?;
    let patch = json!({"metadata": {"uid": uid, "annotations": {key: value}}});
    api.objects.patch(Kind::Pod, program.namespace(), &name, &patch).await?;
    Ok(().into_response())
}

pub async fn exchange(api: &Api, direction: Direction, request: Request) -> Result<Response> {
    let (attempt, _) = admit(api, request.headers()).await?;
    match direction {
        Direction::Download => {
            let task = api.store.parcel(&attempt, direction).await?;
            let task = task.ok_or_else(|| Code::NotFound.because("this attempt has no task to download"))?;
            Ok(([(header::CONTENT_TYPE, "application/json")], task).into_response())
        }
        Direction::Upload => {
            let declared =
                request.headers().get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
            let size: usize = declared.unwrap_or(MAX_PARCEL_BYTES);
            if size > MAX_PARCEL_BYTES {
                return Err(
                    Code::TooLarge.because(format!("a report may take at most {MAX_PARCEL_BYTES} bytes"))
                );
            }
            let _room = api.uploads.acquire_many(size as u32).await;
            // Should the attempt end meanwhile, this stores a parcel that nothing will read.
            api.store.put_parcel(&attempt, direction, &read_body(request.into_body(), size).await?).await?;
            Ok(().into_response())
        }
    }
}

fn is_under_way(node: &Node, attempt: &Attempt) -> bool {
    !node.phase.is_terminal()
        && node.pod().is_some_and(|pod| pod.incarnation == attempt.incarnation && pod.collecting.is_none())
}
