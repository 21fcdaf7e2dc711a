//! The expr language, which Argo uses in `{{= }}` tags, hooks, retry conditions and outputs.
//!
//! `lexer` and `parser` build the tree in `ast`, and `eval` walks it. Variables, the time and
//! randomness come only from a [`Scope`], and `context` bounds the work.

mod ast;
mod builtins;
mod context;
mod eval;
mod function;
mod jsonpath;
mod lexer;
mod loops;
mod operators;
mod parsed;
mod parser;
mod quirks;
mod sprig;
mod strings;
#[cfg(test)]
mod tests;
mod time;
mod value;
mod variables;

use std::collections::HashSet;

use ast::{Node, Use};
pub(crate) use context::Budget;
use context::{Context, Occurrence};
use eval::Evaluator;
pub use parsed::forget_unused;
use value::Value;
pub(crate) use variables::exists;

use crate::scope::{InPod, Scope};

/// The first parts of the names that Argo gives to most expressions.
pub(crate) const NAMESPACES: [&str; 6] = ["steps", "tasks", "inputs", "outputs", "workflow", "item"];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ExprError {
    /// The position counts characters, from 1.
    #[error("{message} at position {position}")]
    Syntax { message: String, position: usize },
    /// Argo does not have it either.
    #[error("there is no function {0}")]
    UnknownFunction(String),
    #[error("the function {0} is not supported")]
    Unsupported(String),
    /// A call with too few or too many arguments.
    #[error("{0}")]
    Arity(String),
    #[error("unknown variable {0}")]
    UnknownVariable(String),
    #[error("{0}")]
    Eval(String),
    #[error("the expression exceeds the limit on {0}")]
    Limit(&'static str),
}

impl ExprError {
    /// Whether Argo parses the expression, and finds the fault only when it evaluates it.
    pub(crate) fn is_found_late(&self) -> bool {
        matches!(self, Self::UnknownFunction(_) | Self::Arity(_) | Self::UnknownVariable(_) | Self::Eval(_))
    }
}

type Result<T, E = ExprError> = std::result::Result<T, E>;

fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(ExprError::Eval(message.into()))
}

/// A parsed expression, all of whose functions exist.
#[derive(Debug, Clone)]
pub struct Expr {
    root: Node,
    /// Goes into the seed, so that different expressions draw different values.
    source: Box<str>,
}

impl Expr {
    pub fn parse(src: &str) -> Result<Expr> {
        Ok(Expr { root: parser::parse(src)?, source: src.into() })
    }

    /// The flat names that the expression reads, once each and in order. A name stops before the
    /// first computed key, so `steps[item].status` gives `steps` and `item`.
    pub fn variables(&self) -> Vec<String> {
        let mut seen = HashSet::new();
        let names = self.root.uses().into_iter().map(|used| used.keys.join("."));
        names.filter(|name| seen.insert(name.clone())).collect()
    }

    /// The same, each with whether `??` or `?.` says what to do without it.
    pub(crate) fn uses(&self) -> impl Iterator<Item = (String, bool)> {
        self.root.uses().into_iter().map(|used| (used.keys.join("."), used.optional))
    }

    /// What in it is likely a mistake.
    pub(crate) fn quirks(&self) -> Vec<String> {
        quirks::find(&self.root)
    }

    pub fn eval(&self, scope: &dyn Scope) -> Result<serde_json::Value> {
        self.value(scope, &Budget::default(), 0)?.to_json()
    }

    /// The variables that `scope` lacks and that no `??` or `?.` makes optional. As in Argo, nothing
    /// makes the first part of a name optional.
    pub(crate) fn missing(&self, scope: &dyn Scope) -> Vec<String> {
        let lacking = |used: Use| {
            let required = if used.optional { &used.keys[..1] } else { &used.keys };
            let exists =
                variables::exists(scope, &used.keys) || (used.optional && variables::exists(scope, required));
            (!exists).then(|| required.join("."))
        };
        self.root.uses().into_iter().filter_map(lacking).collect()
    }

    /// `None` for nil. Each `index` draws other random values from the same scope.
    pub(crate) fn eval_within(
        &self,
        scope: &dyn Scope,
        budget: &Budget,
        index: u64,
    ) -> Result<Option<serde_json::Value>> {
        let value = self.value(scope, budget, index)?;
        (!value.is_nil()).then(|| value.to_json()).transpose()
    }

    fn value(&self, scope: &dyn Scope, budget: &Budget, index: u64) -> Result<Value> {
        let uses = self.root.uses();
        check_names(&uses, scope)?;
        let reads_pod = uses.iter().any(|used| matches!(used.keys[0], "pod" | "outputs"));
        let scope = if reads_pod { &InPod(scope) } else { scope };
        let occurrence = Occurrence { source: &self.source, index };
        Evaluator::new(&mut Context::new(scope, budget, occurrence)).eval(&self.root)
    }
}

/// Argo looks up the first part of every name before it evaluates anything, so a misspelt one is
/// an error even in a branch that is not taken. Its own are spared, as listing them may be slow.
fn check_names(uses: &[Use], scope: &dyn Scope) -> Result<()> {
    let unknown = |root: &&str| !NAMESPACES.contains(root) && !variables::exists(scope, &[root]);
    let root = uses.iter().map(|used| used.keys[0]).find(unknown);
    root.map_or(Ok(()), |root| Err(ExprError::UnknownVariable(crate::gofmt::excerpt(root))))
}

pub fn eval_bool(src: &str, scope: &dyn Scope) -> Result<bool> {
    Expr::parse(src)?.value(scope, &Budget::default(), 0)?.condition()
}

/// The text that Argo stores for an output parameter's `valueFrom.expression`. That is Go's `%v`
/// and not JSON: a list reads `[a b]`. Nil is an error, so that the parameter's default applies.
pub fn eval_text(src: &str, scope: &dyn Scope) -> Result<String> {
    match Expr::parse(src)?.value(scope, &Budget::default(), 0)? {
        Value::Nil => fail("the result is nil"),
        value => Ok(value.to_string()),
    }
}
