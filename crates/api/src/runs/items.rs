//! The items of a loop, one row each however often it was tried.

use axum::response::Response;
use tiphys_engine::names;
use tiphys_model::{Node, Parameter, Role, State};

use super::nodes::{MAX_PAGE, Search};
use crate::call::{Call, reply};
use crate::error::Result;
use crate::types::{Item, ItemPage, ItemQuery};

pub async fn page(call: Call) -> Result<Response> {
    let query: ItemQuery = call.params.typed()?;
    let Some(planned) = call.api.planned(&call.workflow().await?).await? else {
        return reply(ItemPage::default());
    };
    let search = Search::of_items(&call.api.store, planned, &query).await?;
    let batch =
        search.page(&call.api.store, query.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE) as usize).await?;
    let items = batch.nodes.iter().filter(|node| node.role == Role::Item).map(item).collect();
    reply(ItemPage { items, next: batch.next.map(|path| path.to_string()) })
}

fn item(node: &Node) -> Item {
    let values = |parameters: &[Parameter]| {
        parameters
            .iter()
            .filter_map(|it| Some((it.name.clone(), it.value.as_ref()?.as_str().to_owned())))
            .collect()
    };
    let outputs = &node.data.outputs;
    Item {
        index: node.path.index().unwrap_or_default(),
        name: names::display_name(node).to_owned(),
        path: node.path.to_string(),
        phase: node.phase.to_string(),
        message: node.message.clone(),
        exit_code: outputs.exit_code.as_ref().and_then(|code| code.parse().ok()),
        attempts: match &node.state {
            State::Retry(retry) => retry.attempts,
            State::Unresolved | State::PassedOver | State::Aborted => 0,
            _ => 1,
        },
        inputs: values(&node.data.inputs.parameters),
        outputs: values(&outputs.parameters),
        result: outputs.result.as_ref().map(|result| result.as_str().to_owned()),
    }
}
