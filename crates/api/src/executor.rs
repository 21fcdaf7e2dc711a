//! The executor's two routes. An attempt's token opens that attempt's parcels, while it runs.

use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use tiphys_engine::pod::verify_token;
use tiphys_model::Node;
use tiphys_model::exec::{MAX_PARCEL_BYTES, claimed_attempt};
use tiphys_model::pod::Attempt;
use tiphys_store::Direction;

use crate::Api;
use crate::auth::{bad_token, bearer};
use crate::call::read_body;
use crate::error::{Code, Result};

/// The bytes of uploads that may be in memory at once. The rest wait their turn.
pub const UPLOAD_BUDGET: usize = 2 * MAX_PARCEL_BYTES;

pub async fn exchange(api: &Api, direction: Direction, request: Request) -> Result<Response> {
    let token = bearer(request.headers())?;
    let attempt = claimed_attempt(token).ok_or_else(bad_token)?;
    let spec = api.store.run_spec(attempt.run).await?.ok_or_else(bad_token)?;
    verify_token(&spec.settings.secret, token).ok_or_else(bad_token)?;
    let node = api.store.node(attempt.run, &attempt.path).await?;
    if attempt.generation != spec.generation || !node.is_some_and(|node| is_under_way(&node, &attempt)) {
        return Err(Code::Gone.because("this attempt is over"));
    }
    drop(spec);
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
