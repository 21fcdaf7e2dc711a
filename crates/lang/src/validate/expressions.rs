//! Expressions, in tags and in fields of their own: that they parse, and what in them is likely a mistake.

use super::values::literal;
use super::variables::Place;
use super::{Checker, Purpose};
use crate::diagnostic::{Diagnostic, quoted};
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

impl Checker<'_> {
    /// A field that holds an expression with no braces around it.
    pub(super) fn expression(&mut self, at: &At<'_>) {
        match literal(at).map(|source| Expr::parse(&source)) {
            Some(Ok(expr)) => self.likely_mistakes(&expr, &at.field, None),
            Some(Err(cause)) => self.invalid(&at.field, &cause, format!("invalid expression: {cause}")),
            None => {}
        }
    }

    /// What stands between `{{=` and `}}`.
    pub(super) fn expression_tag(&mut self, source: &str, field: &Field, place: Option<&Place<'_>>) {
        match Expr::parse(source) {
            Ok(expr) => self.likely_mistakes(&expr, field, place),
            // The inner tag is filled in before the expression is parsed.
            Err(_) if source.contains("{{") => {}
            Err(cause) => {
                let message = format!("invalid expression {}: {cause}", quoted(source));
                if cause.is_found_late() {
                    self.warning(field, message + ", so it fails, or stays as written");
                } else {
                    self.invalid(field, &cause, message);
                }
            }
        }
    }

    /// What Argo can evaluate and Tiphys cannot is refused wherever the workflow can reach it.
    fn invalid(&mut self, field: &Field, cause: &ExprError, message: String) {
        if matches!(cause, ExprError::Unsupported(_)) && self.reachable {
            self.out.push(Diagnostic::error(field, message));
        } else {
            self.flaw(field, message);
        }
    }

    fn likely_mistakes(&mut self, expr: &Expr, field: &Field, place: Option<&Place<'_>>) {
        // Nobody sees the warnings of a run.
        if self.purpose == Purpose::Run {
            return;
        }
        for quirk in expr.quirks() {
            self.warning(field, quirk);
        }
        let unknown = expr.uses().find(|(name, optional)| {
            let root = name.split('.').next().unwrap_or(name);
            let is_parameter =
                ["inputs.parameters.", "workflow.parameters."].iter().any(|all| name.starts_with(all));
            let is_known_root = NAMESPACES.contains(&root) || ROOTS.contains(&root);
            !is_known_root
                || (is_parameter
                    && !optional
                    && place.is_some_and(|place| self.resolve(name, place).is_none()))
        });
        if let Some((name, _)) = unknown {
            let hyphen = "a name with a hyphen needs brackets, as in inputs.parameters['a-b']";
            self.warning(
                field,
                format!("the expression reads {}, which does not exist here ({hyphen})", quoted(&name)),
            );
        }
    }
}
