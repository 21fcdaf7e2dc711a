//! Expressions, in tags and in fields of their own: that they parse, and what in them is likely a mistake.

use super::Purpose;
use super::checker::Checker;
use super::scope::TagScope;
use super::values::literal;
use crate::diagnostic::quoted;
use crate::expr::{Expr, ExprError, NAMESPACES};
use crate::field::{At, Field};

/// With [`NAMESPACES`], the first parts of all the names that some field of a workflow can read.
const ROOTS: [&str; 12] = [
    "retries",
    "lastRetry",
    "pod",
    "node",
    "status",
    "duration",
    "exitCode",
    "resourcesDuration",
    "request",
    "response",
    "data",
    "$env",
];

/// A field that holds an expression with no braces around it.
pub(super) fn check_expression(checker: &mut Checker<'_>, at: &At<'_>) {
    match literal(at).map(|source| Expr::parse(&source)) {
        Some(Ok(expr)) => warn_of_mistakes(checker, &expr, &at.field, None),
        Some(Err(cause)) => {
            report_invalid(checker, &at.field, &cause, format!("invalid expression: {cause}"))
        }
        None => {}
    }
}

/// What stands between `{{=` and `}}`.
pub(super) fn check_expression_tag(
    checker: &mut Checker<'_>,
    source: &str,
    field: &Field,
    scope: Option<&TagScope<'_>>,
) {
    match Expr::parse(source) {
        Ok(expr) => warn_of_mistakes(checker, &expr, field, scope),
        // The inner tag is filled in before the expression is parsed.
        Err(_) if source.contains("{{") => {}
        Err(cause) => {
            let message = format!("invalid expression {}: {cause}", quoted(source));
            if cause.is_found_late() {
                checker.warning(field, message + ", so it fails, or stays as written");
            } else {
                report_invalid(checker, field, &cause, message);
            }
        }
    }
}

fn report_invalid(checker: &mut Checker<'_>, field: &Field, cause: &ExprError, message: String) {
    if matches!(cause, ExprError::Unsupported(_)) {
        checker.unsupported(field, message);
    } else {
        checker.error_if_reachable(field, message);
    }
}

fn warn_of_mistakes(checker: &mut Checker<'_>, expr: &Expr, field: &Field, scope: Option<&TagScope<'_>>) {
    // Nobody sees the warnings of a run.
    if checker.purpose() == Purpose::Run {
        return;
    }
    for quirk in expr.quirks() {
        checker.warning(field, quirk);
    }
    let unknown = expr.uses().find(|(name, optional)| {
        let root = name.split('.').next().unwrap_or(name);
        let is_parameter =
            ["inputs.parameters.", "workflow.parameters."].iter().any(|all| name.starts_with(all));
        let is_known_root = NAMESPACES.contains(&root) || ROOTS.contains(&root);
        !is_known_root
            || (is_parameter
                && !optional
                && scope.is_some_and(|scope| scope.resolve(name, checker.globals()).is_none()))
    });
    if let Some((name, _)) = unknown {
        let hyphen = "a name with a hyphen needs brackets, as in inputs.parameters['a-b']";
        checker.warning(
            field,
            format!("the expression reads {}, which does not exist here ({hyphen})", quoted(&name)),
        );
    }
}
