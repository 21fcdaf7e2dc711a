//! Reads the executor's report, and evaluates the expressions that the executor cannot.

use serde_json::Value;
use tiphys_lang::expr::{self, Expr};
use tiphys_lang::{MapScope, gofmt};
use tiphys_model::Values;
use tiphys_model::exec::{Exchange, Report};

use crate::Error;
use crate::error::{InField, Result};

/// The outputs in an upload parcel, and why they fail a step whose pod succeeded, if they do.
pub fn read_upload(bytes: &[u8]) -> Result<(Values, Option<String>)> {
    let mut report: Report = serde_json::from_slice(bytes)
        .map_err(|error| Error::Invalid(format!("the step's uploaded outputs are unreadable: {error}")))?;
    let failure = settle(&mut report).err().map(|error| error.to_string());
    Ok((report.outputs, failure))
}

/// Finishes an `http` or `data` step. An error is the reason that the step has failed.
pub fn settle(report: &mut Report) -> Result<()> {
    let Some(result) = report.outputs.result.as_mut().filter(|result| result.unread().is_none()) else {
        return Ok(());
    };
    if let Some(Exchange { condition, vars }) = report.exchange.take() {
        let scope: MapScope =
            vars.into_iter().chain([("response.body".to_owned(), result.as_str().into())]).collect();
        if !expr::eval_bool(&condition, &scope).in_field(format_args!("successCondition '{condition}'"))? {
            return Err(Error::Invalid(format!("successCondition '{condition}' evaluated false")));
        }
    }
    if !report.transformations.is_empty() {
        let mut data: Value = serde_json::from_str(result).map_err(Error::invalid).in_field("data.source")?;
        for (index, source) in report.transformations.iter().enumerate() {
            let scope = MapScope::from_iter([("data", data)]);
            let transformed = Expr::parse(source).and_then(|expression| expression.eval(&scope));
            data = transformed.in_field(format_args!("data.transformation[{index}]"))?;
        }
        *result = gofmt::to_json(&data).into();
    }
    Ok(())
}
