//! Reads the executor's report, and evaluates the expressions that the executor cannot.

use serde_json::Value;
use tiphys_lang::expr::{self, Expr};
use tiphys_lang::{MapScope, gofmt};
use tiphys_model::Values;
use tiphys_model::exec::{Exchange, Report};

/// The outputs in an upload parcel, and why they fail a step whose pod succeeded, if they do.
pub fn read_upload(bytes: &[u8]) -> Result<(Values, Option<String>), String> {
    let mut report: Report = serde_json::from_slice(bytes)
        .map_err(|error| format!("the step's uploaded outputs are unreadable: {error}"))?;
    let failure = settle(&mut report).err();
    Ok((report.outputs, failure))
}

/// Finishes an `http` or `data` step. An error is the reason that the step has failed.
pub(super) fn settle(report: &mut Report) -> Result<(), String> {
    let Some(result) = report.outputs.result.as_mut().filter(|result| result.unread().is_none()) else {
        return Ok(());
    };
    if let Some(Exchange { condition, vars }) = report.exchange.take() {
        let scope: MapScope =
            vars.into_iter().chain([("response.body".to_owned(), result.as_str().into())]).collect();
        match expr::eval_bool(&condition, &scope) {
            Ok(true) => {}
            Ok(false) => return Err(format!("successCondition '{condition}' evaluated false")),
            Err(error) => return Err(format!("successCondition '{condition}': {error}")),
        }
    }
    if !report.transformations.is_empty() {
        let mut data: Value =
            serde_json::from_str(result).map_err(|error| format!("data.source: {error}"))?;
        for (index, source) in report.transformations.iter().enumerate() {
            let scope = MapScope::from_iter([("data", data)]);
            let transformed = Expr::parse(source).and_then(|expression| expression.eval(&scope));
            data = transformed.map_err(|error| format!("data.transformation[{index}]: {error}"))?;
        }
        *result = gofmt::to_json(&data).into();
    }
    Ok(())
}
