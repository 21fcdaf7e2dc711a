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
mod parser;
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
use context::Context;
use eval::Evaluator;
use value::Value;

use crate::scope::Scope;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ExprError {
    /// The position counts characters, from 1.
    #[error("{message} at position {position}")]
    Syntax { message: String, position: usize },
    #[error("the function {0} is not supported")]
    UnknownFunction(String),
    #[error("unknown variable {0}")]
    UnknownVariable(String),
    #[error("{0}")]
    Eval(String),
    #[error("the expression exceeds the limit on {0}")]
    Limit(&'static str),
}

type Result<T, E = ExprError> = std::result::Result<T, E>;

fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(ExprError::Eval(message.into()))
}

/// A parsed expression, all of whose functions exist.
#[derive(Debug, Clone)]
pub struct Expr {
    root: Node,
    /// Stands for the source in the seed, so that different expressions draw different values.
    fingerprint: u64,
}

impl Expr {
    pub fn parse(src: &str) -> Result<Expr> {
        let fingerprint = src.bytes().fold(0, |hash, byte| context::mix(hash ^ u64::from(byte)));
        Ok(Expr { root: parser::parse(src)?, fingerprint })
    }

    /// The flat names that the expression reads, once each and in order. A name stops before the
    /// first computed key, so `steps[item].status` gives `steps` and `item`.
    pub fn variables(&self) -> Vec<String> {
        let mut seen = HashSet::new();
        let names = self.root.uses().into_iter().map(|used| used.keys.join("."));
        names.filter(|name| seen.insert(name.clone())).collect()
    }

    pub fn eval(&self, scope: &dyn Scope) -> Result<serde_json::Value> {
        self.eval_within(scope, &Budget::default(), 0)
    }

    /// The variables that `scope` lacks and that no `??` or `?.` makes optional.
    pub(crate) fn missing(&self, scope: &dyn Scope) -> Vec<String> {
        let lacking = |used: &Use| !used.optional && !variables::exists(scope, &used.keys);
        self.root.uses().into_iter().filter(lacking).map(|used| used.keys.join(".")).collect()
    }

    /// Each `salt` draws other random values from the same scope.
    pub(crate) fn eval_within(
        &self,
        scope: &dyn Scope,
        budget: &Budget,
        salt: u64,
    ) -> Result<serde_json::Value> {
        self.value(scope, budget, salt)?.to_json()
    }

    fn value(&self, scope: &dyn Scope, budget: &Budget, salt: u64) -> Result<Value> {
        Evaluator::new(&mut Context::new(scope, budget, self.fingerprint ^ salt)).eval(&self.root)
    }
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
