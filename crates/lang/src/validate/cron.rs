//! The fields that only a CronWorkflow has.

use crate::cron::Schedule;
use crate::diagnostic::{Diagnostic, quoted, suggestion};
use crate::expr::Expr;
use crate::field::{At, list};
use crate::tags;

/// Leaves room in a workflow's name for a dash and the time.
const MAX_NAME: usize = 52;
const POLICIES: [&str; 3] = ["Allow", "Forbid", "Replace"];

pub(crate) fn cron(object: &At<'_>, out: &mut Vec<Diagnostic>) {
    super::object_name(object, MAX_NAME, out);
    let spec = object.get("spec");
    let mut error = |at: At<'_>, message: String| out.push(Diagnostic::error(&at.field, message));
    if let Err(cause) = Schedule::parse("@daily", spec.value["timezone"].as_str()) {
        error(spec.get("timezone"), cause.to_string());
    }
    if list(&spec.value["schedules"]).is_empty() {
        error(spec.get("schedules"), "at least one schedule is required".to_owned());
    }
    for schedule in spec.get("schedules").items() {
        if let Some(Err(cause)) = schedule.value.as_str().map(|text| Schedule::parse(text, None)) {
            error(schedule, cause.to_string());
        }
    }
    if let Some(policy) = spec.value["concurrencyPolicy"].as_str().filter(|policy| !POLICIES.contains(policy))
    {
        let message = format!("{} is not one of {}", quoted(policy), POLICIES.join(", "));
        error(spec.get("concurrencyPolicy"), message + &suggestion(policy, POLICIES));
    }
    if spec.value["startingDeadlineSeconds"].as_i64().is_some_and(i64::is_negative) {
        error(spec.get("startingDeadlineSeconds"), "must be 0 or more".to_owned());
    }
    let stop = spec.get("stopStrategy").get("expression");
    if let Some(Err(cause)) = stop.value.as_str().map(Expr::parse) {
        error(stop, format!("invalid expression: {cause}"));
    }
    if let Err(cause) = tags::references(spec.text("when")) {
        error(spec.get("when"), super::variables::bad_tag(cause));
    }
}
