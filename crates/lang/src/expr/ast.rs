//! The syntax tree. Sequences are flat, so that only brackets and the like make it deep.

use super::function::Function;
use super::loops::Loop;
use super::operators::{Binary, Unary};
use super::value::Value;

#[derive(Debug, Clone)]
pub(super) enum Node {
    Literal(Value),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
    /// A name from the scope. Its first links spell the rest of the flat name.
    Variable(String, Vec<Link>),
    /// A `let` binding, counted from the outermost.
    Local(usize),
    Pointer(Pointer),
    Chain(Box<Node>, Vec<Link>),
    Unary(Unary, Box<Node>),
    /// Operators applied from left to right.
    Fold(Box<Node>, Vec<(Operator, Node)>),
    /// The condition, then the two branches.
    If(Box<[Node; 3]>),
    /// Statements, then the result.
    Block(Vec<Statement>, Box<Node>),
    Call(&'static Function, Vec<Node>),
    /// The list, then the predicate and a further argument if there are any.
    Loop(Loop, Vec<Node>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Operator {
    And,
    Or,
    Coalesce,
    Binary(Binary),
    /// As in `not in`.
    Negated(Binary),
    /// The second comparison of `a < b < c`, whose left operand is `b`.
    Chained(Binary),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Pointer {
    Element,
    Index,
    Accumulator,
}

#[derive(Debug, Clone)]
pub(super) enum Statement {
    Let(Node),
    Discard(Node),
}

#[derive(Debug, Clone)]
pub(super) struct Link {
    pub access: Access,
    /// Written with `?.`: nil on its left ends the chain.
    pub optional: bool,
}

#[derive(Debug, Clone)]
pub(super) enum Access {
    Key(Node),
    Slice(Option<Node>, Option<Node>),
    Method(&'static Function, Vec<Node>),
}

/// One mention of a variable.
pub(super) struct Use<'n> {
    pub keys: Vec<&'n str>,
    /// The expression says what to do without it.
    pub optional: bool,
}

impl Node {
    pub fn uses(&self) -> Vec<Use<'_>> {
        let mut uses = Vec::new();
        self.collect(false, &mut uses);
        uses
    }

    /// Whether Argo knows its type without evaluating it. It knows none inside a map, where most
    /// variables and all of sprig are.
    pub fn is_typed(&self) -> bool {
        const TYPED: &str = "int float string type len toJson toJSON toBase64 fromBase64 trim trimPrefix \
            trimSuffix upper lower replace repeat join indexOf lastIndexOf hasPrefix hasSuffix";
        match self {
            Node::Literal(_) | Node::Map(_) => true,
            Node::Variable(_, links) => links.is_empty(),
            Node::List(items) => items.iter().all(Node::is_typed),
            Node::Call(function, _) => {
                !function.is_sprig && TYPED.split_whitespace().any(|name| name == function.name)
            }
            Node::Unary(_, operand) => operand.is_typed(),
            Node::Fold(first, rest) => {
                first.is_typed()
                    && rest.iter().all(|(operator, node)| *operator != Operator::Coalesce && node.is_typed())
            }
            _ => false,
        }
    }

    /// The `let` binding whose map a call such as `sprig.set` changes.
    pub fn changed_local(&self) -> Option<usize> {
        let Node::Call(function, arguments) = self else { return None };
        let changes =
            function.is_sprig && matches!(function.name, "set" | "unset" | "merge" | "mergeOverwrite");
        if !changes {
            return None;
        }
        match arguments.first()? {
            Node::Local(index) => Some(*index),
            inner => inner.changed_local(),
        }
    }

    /// From left to right.
    pub fn children(&self) -> Vec<&Node> {
        match self {
            Node::Literal(_) | Node::Local(_) | Node::Pointer(_) => Vec::new(),
            Node::List(nodes) | Node::Call(_, nodes) | Node::Loop(_, nodes) => nodes.iter().collect(),
            Node::Map(pairs) => pairs.iter().flat_map(|(key, value)| [key, value]).collect(),
            Node::If(parts) => parts.iter().collect(),
            Node::Unary(_, operand) => vec![operand],
            Node::Block(statements, result) => {
                let nodes = statements.iter().map(|(Statement::Let(node) | Statement::Discard(node))| node);
                nodes.chain([&**result]).collect()
            }
            Node::Chain(base, links) => {
                [&**base].into_iter().chain(links.iter().flat_map(Link::operands)).collect()
            }
            Node::Variable(_, links) => links.iter().flat_map(Link::operands).collect(),
            Node::Fold(first, rest) => {
                [&**first].into_iter().chain(rest.iter().map(|(_, operand)| operand)).collect()
            }
        }
    }

    fn collect<'n>(&'n self, guarded: bool, uses: &mut Vec<Use<'n>>) {
        let mut fallback = None;
        match self {
            Node::Variable(root, links) => {
                let keys =
                    [root.as_str()].into_iter().chain(links.iter().map_while(Link::static_key)).collect();
                uses.push(Use { keys, optional: guarded || links.iter().any(|link| link.optional) });
            }
            Node::Fold(_, rest) => {
                fallback = rest.iter().rposition(|(operator, _)| *operator == Operator::Coalesce)
            }
            _ => {}
        }
        for (index, child) in self.children().into_iter().enumerate() {
            child.collect(guarded || fallback.is_some_and(|last| index <= last), uses);
        }
    }
}

impl Link {
    pub fn static_key(&self) -> Option<&str> {
        match &self.access {
            Access::Key(Node::Literal(Value::Text(key))) => Some(key),
            _ => None,
        }
    }

    fn operands(&self) -> Vec<&Node> {
        match &self.access {
            Access::Key(key) => vec![key],
            Access::Slice(from, to) => from.iter().chain(to).collect(),
            Access::Method(_, arguments) => arguments.iter().collect(),
        }
    }
}
