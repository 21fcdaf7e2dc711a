//! Walks the syntax tree.

use std::collections::HashMap;

use super::ast::{Access, Link, Node, Operator, Pointer, Statement};
use super::context::Context;
use super::operators::{self, Binary};
use super::value::{Fields, Value};
use super::variables::{self, MAX_KEYS, Resolved};
use super::{ExprError, Result, fail};
use crate::gofmt::excerpt;

/// What `#`, `#index` and `#acc` stand for.
#[derive(Default)]
pub(super) struct Pointers {
    pub element: Value,
    pub index: usize,
    pub accumulator: Value,
}

pub(super) struct Evaluator<'c, 's> {
    pub cx: &'c mut Context<'s>,
    pub locals: Vec<Value>,
    pointers: Pointers,
    /// A predicate would otherwise ask the scope again for every element.
    resolved: HashMap<Vec<String>, Resolved>,
}

impl<'c, 's> Evaluator<'c, 's> {
    pub fn new(cx: &'c mut Context<'s>) -> Self {
        Self { cx, locals: Vec::new(), pointers: Pointers::default(), resolved: HashMap::new() }
    }

    pub fn eval(&mut self, node: &Node) -> Result<Value> {
        self.cx.step()?;
        match node {
            Node::Literal(value) => Ok(value.clone()),
            Node::Local(index) => Ok(self.locals[*index].clone()),
            Node::Pointer(Pointer::Element) => Ok(self.pointers.element.clone()),
            Node::Pointer(Pointer::Index) => Ok(self.pointers.index.into()),
            Node::Pointer(Pointer::Accumulator) => Ok(self.pointers.accumulator.clone()),
            Node::List(items) => self.all(items).and_then(|items| self.cx.keep(items.into())),
            Node::Map(pairs) => self.map(pairs),
            Node::Variable(root, links) => self.variable(root, links),
            Node::Chain(base, links) => self.eval(base).and_then(|base| self.follow(base, links)),
            Node::Unary(operator, operand) => self.eval(operand).and_then(|operand| operator.apply(&operand)),
            Node::Fold(first, rest) => self.fold(first, rest),
            Node::If(parts) => self.branch(parts),
            Node::Block(statements, result) => self.block(statements, result),
            Node::Call(function, arguments) => {
                let result = self.all(arguments).and_then(|arguments| function.call(self.cx, &arguments));
                if let (Some(index), Ok(changed)) = (node.changed_local(), &result) {
                    self.locals[index] = changed.clone();
                }
                result
            }
            Node::Loop(kind, arguments) => kind.run(self, arguments),
        }
    }

    pub fn eval_with(&mut self, pointers: Pointers, node: &Node) -> Result<Value> {
        let outer = std::mem::replace(&mut self.pointers, pointers);
        let value = self.eval(node);
        self.pointers = outer;
        value
    }

    fn all(&mut self, nodes: &[Node]) -> Result<Vec<Value>> {
        nodes.iter().map(|node| self.eval(node)).collect()
    }

    fn map(&mut self, pairs: &[(Node, Node)]) -> Result<Value> {
        let mut fields = Fields::new();
        for (key, value) in pairs {
            fields.insert(self.key(key)?.to_key(), self.eval(value)?);
        }
        self.cx.keep(fields.into())
    }

    /// Using a value as a key reads all of it.
    fn key(&mut self, node: &Node) -> Result<Value> {
        self.eval(node).and_then(|key| self.cx.keep(key))
    }

    fn branch(&mut self, [condition, then, otherwise]: &[Node; 3]) -> Result<Value> {
        let taken = if self.eval(condition)?.condition()? { then } else { otherwise };
        self.eval(taken)
    }

    fn block(&mut self, statements: &[Statement], result: &Node) -> Result<Value> {
        let outer = self.locals.len();
        let ran = statements.iter().try_for_each(|statement| match statement {
            Statement::Let(node) => self.eval(node).map(|value| self.locals.push(value)),
            Statement::Discard(node) => self.eval(node).map(drop),
        });
        let value = ran.and_then(|()| self.eval(result));
        self.locals.truncate(outer);
        value
    }

    fn fold(&mut self, first: &Node, rest: &[(Operator, Node)]) -> Result<Value> {
        let mut left = self.eval(first)?;
        let mut right = Value::Nil;
        let mut may_be_typed = true;
        for (index, (operator, operand)) in rest.iter().enumerate() {
            let settled = match operator {
                Operator::And | Operator::Chained(_) => !left.condition()?,
                Operator::Or => left.condition()?,
                Operator::Coalesce => !left.is_nil(),
                Operator::Binary(_) | Operator::Negated(_) => false,
            };
            if settled {
                continue;
            }
            let previous = std::mem::replace(&mut right, self.eval(operand)?);
            if let Operator::Binary(binary) | Operator::Negated(binary) = operator
                && let Err(mismatch) = binary.check_types(&left, &right)
                && may_be_typed
            {
                may_be_typed = first.is_typed() && rest[..=index].iter().all(|(_, node)| node.is_typed());
                if may_be_typed {
                    return Err(mismatch);
                }
            }
            let mut apply = |binary: &Binary, left| binary.apply(self.cx, left, &right);
            left = match operator {
                Operator::And | Operator::Or | Operator::Coalesce => right.clone(),
                Operator::Binary(binary) => apply(binary, &left)?,
                Operator::Chained(binary) => apply(binary, &previous)?,
                Operator::Negated(binary) => (!apply(binary, &left)?.condition()?).into(),
            };
        }
        Ok(left)
    }

    /// Asks the scope for the whole path at once, so that `steps[name].status` never builds `steps`.
    fn variable(&mut self, root: &str, links: &[Link]) -> Result<Value> {
        let mut keys = Vec::new();
        for link in links.iter().take(MAX_KEYS - 1) {
            let Access::Key(key) = &link.access else { break };
            keys.push(self.key(key)?);
        }
        let path: Vec<_> = [root].into_iter().chain(keys.iter().map_while(Value::as_text)).collect();
        let Resolved { mut value, keys: taken, known } = self.resolve(&path)?;
        if !known && links.get(taken - 1).is_some_and(|link| !link.optional) {
            return Err(ExprError::UnknownVariable(excerpt(&path.join("."))));
        }
        for (link, key) in links.iter().zip(&keys).skip(taken - 1) {
            if link.optional && value.is_nil() {
                return Ok(value);
            }
            value = value.member(key)?;
        }
        self.follow(value, &links[keys.len()..])
    }

    fn resolve(&mut self, path: &[&str]) -> Result<Resolved> {
        let owned: Vec<_> = path.iter().map(|key| (*key).to_owned()).collect();
        if let Some(resolved) = self.resolved.get(&owned) {
            return Ok(resolved.clone());
        }
        let resolved = variables::resolve(self.cx, path)?;
        self.resolved.insert(owned, resolved.clone());
        Ok(resolved)
    }

    fn follow(&mut self, mut value: Value, links: &[Link]) -> Result<Value> {
        for link in links {
            if link.optional && value.is_nil() {
                break;
            }
            value = match &link.access {
                Access::Key(key) => value.member(&self.key(key)?)?,
                Access::Slice(from, to) => {
                    let part = operators::slice(
                        &value,
                        self.bound(from.as_ref(), 0)?,
                        self.bound(to.as_ref(), i64::MAX)?,
                    )?;
                    self.cx.keep(part)?
                }
                Access::Method(method, arguments) => {
                    let arguments = [vec![value], self.all(arguments)?].concat();
                    method.call(self.cx, &arguments)?
                }
            };
        }
        Ok(value)
    }

    fn bound(&mut self, node: Option<&Node>, default: i64) -> Result<i64> {
        let Some(node) = node else { return Ok(default) };
        let bound = self.eval(node)?;
        bound.as_index().map_or_else(|| fail(format!("a slice needs numbers, not {}", bound.describe())), Ok)
    }
}
