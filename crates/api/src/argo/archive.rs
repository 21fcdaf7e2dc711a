//! The archive, which is every finished run in the store. Getting and resubmitting one are the
//! handlers of a live workflow.

use std::time::{Duration, Instant};

use axum::response::Response;
use serde_json::json;
use tiphys_cluster::{Kind, found};

use crate::call::{Call, reply};
use crate::error::{Code, Result, invalid};
use crate::listing::Listing;
use crate::mirror::label_selector;
use crate::subject::metadata;

/// Enough for the clean-up of a workflow that was deleted a moment ago.
const CLEANUP_PATIENCE: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(200);

pub async fn list(call: Call) -> Result<Response> {
    let listing = Listing::of_archive(super::page_request(&call)?)?;
    super::lists::reply(call, listing).await
}

pub async fn delete(call: Call) -> Result<Response> {
    let run =
        call.archived.as_ref().ok_or_else(|| Code::NotFound.because("no archived workflow is named"))?;
    let object = found(call.objects.get(Kind::Workflow, &run.namespace, &run.name).await)?;
    // The archive has no copy: these rows are the only record of the workflow, and all that a retry has.
    if object.is_some_and(|object| metadata(&object, "uid") == run.uid) {
        return Err(
            Code::Conflict.because(format!("{} is still in the cluster: delete it there first", run.name))
        );
    }
    // The clean-up needs these rows too.
    let began = Instant::now();
    while call.api.store.chores().awaits_cleanup(run).await? {
        if began.elapsed() > CLEANUP_PATIENCE {
            let name = &run.name;
            return Err(Code::Conflict.because(format!(
                "the claims or artifacts of {name} are still to be deleted: ask again later"
            )));
        }
        tokio::time::sleep(POLL).await;
    }
    if !call.api.store.archive().delete(run).await? {
        return Err(Code::Conflict.because(format!("{} is running", run.name)));
    }
    reply(json!({}))
}

/// Makes the Workflow anew, so the right to create one is what it takes. One that exists is not touched.
pub async fn retry(call: Call) -> Result<Response> {
    if found(call.objects.get(Kind::Workflow, &call.namespace, &call.name).await)?.is_some() {
        let name = &call.name;
        return Err(Code::AlreadyExists
            .because(format!("Workflow already exists on cluster, use argo retry {name} instead")));
    }
    super::actions::retry(call).await
}

pub async fn label_keys(call: Call) -> Result<Response> {
    reply(json!({"items": call.api.store.archive().label_keys(call.namespace().as_deref()).await?}))
}

pub async fn label_values(call: Call) -> Result<Response> {
    let selector = label_selector(call.params.get("listOptions.labelSelector").unwrap_or_default())?;
    match selector.terms.as_slice() {
        [term] if term.values.is_none() && !term.negated => reply(
            json!({"items": call.api.store.archive().label_values(call.namespace().as_deref(), &term.key).await?}),
        ),
        _ => Err(invalid("the label selector must be one key".into())),
    }
}
