//! A Pratt parser for expr. It resolves functions and `let` names as it goes.

use std::ops::RangeInclusive;

use super::ast::{Access, Link, Node, Operator, Pointer, Statement};
use super::function::{self, Function};
use super::lexer::{self, Token};
use super::loops::Loop;
use super::operators::{Binary, Unary};
use super::value::Value;
use super::{ExprError, Result, builtins, jsonpath, sprig, time};
use crate::gofmt::excerpt;

/// Far beyond anything written by hand, and small enough to parse on every use.
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// With `MAX_PIPES`, this bounds the recursion of everything that walks the tree.
const MAX_DEPTH: usize = 64;

/// Each pipe makes the tree deeper without making the parser recurse.
const MAX_PIPES: usize = 64;

pub(super) const METHODS: [&[Function]; 2] = [time::METHODS, sprig::VERSION_METHODS];

const RESERVED: &[&str] =
    &["and", "or", "in", "matches", "contains", "startsWith", "endsWith", "let", "if", "else"];

pub(super) fn parse(source: &str) -> Result<Node> {
    Parser::new(source, Dialect::Expr)?.finish()
}

/// Parses a JSONPath filter, in which `@` is the element and `$` is the first local.
pub(super) fn parse_filter(source: &str) -> Result<Node> {
    let mut parser = Parser::new(source, Dialect::Filter)?;
    parser.locals.push("$");
    parser.finish()
}

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Expr,
    /// Has no functions, so `jsonpath` cannot recurse through a path that it is given.
    Filter,
}

struct Parser<'s> {
    source: &'s str,
    dialect: Dialect,
    tokens: Vec<(Token<'s>, usize)>,
    at: usize,
    locals: Vec<&'s str>,
    predicates: usize,
    depth: usize,
    pipes: usize,
}

impl<'s> Parser<'s> {
    fn new(source: &'s str, dialect: Dialect) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(ExprError::Limit("length"));
        }
        let tokens = lexer::tokens(source)?;
        Ok(Self { source, dialect, tokens, at: 0, locals: Vec::new(), predicates: 0, depth: 0, pipes: 0 })
    }

    fn finish(mut self) -> Result<Node> {
        let node = self.block()?;
        if *self.peek() == Token::End { Ok(node) } else { Err(self.unexpected()) }
    }

    fn ahead(&self, count: usize) -> &(Token<'s>, usize) {
        &self.tokens[(self.at + count).min(self.tokens.len() - 1)]
    }

    fn peek(&self) -> &Token<'s> {
        &self.ahead(0).0
    }

    /// The spelling of a symbol or word, and nothing for other tokens.
    fn spelling(&self, ahead: usize) -> &'s str {
        match self.ahead(ahead).0 {
            Token::Symbol(text) | Token::Word(text) => text,
            _ => "",
        }
    }

    fn eat(&mut self, spelling: &str) -> bool {
        let found = self.spelling(0) == spelling;
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, spelling: &str) -> Result<()> {
        if self.eat(spelling) {
            Ok(())
        } else {
            Err(self.error(format!("expected `{spelling}`, found {}", self.peek())))
        }
    }

    fn word(&mut self) -> Result<&'s str> {
        let &Token::Word(word) = self.peek() else {
            return Err(self.error(format!("expected a name, found {}", self.peek())));
        };
        self.at += 1;
        Ok(word)
    }

    fn error(&self, message: impl Into<String>) -> ExprError {
        lexer::syntax_error(self.source, self.ahead(0).1, message)
    }

    fn unexpected(&self) -> ExprError {
        self.error(format!("unexpected {}", self.peek()))
    }

    /// `let` bindings and expressions, separated by semicolons.
    fn block(&mut self) -> Result<Node> {
        let outer = self.locals.len();
        let mut statements = Vec::new();
        let result = loop {
            if self.eat("let") {
                let name = self.word()?;
                self.expect("=")?;
                statements.push(Statement::Let(self.expression(0)?));
                self.expect(";")?;
                self.locals.push(name);
                continue;
            }
            let node = self.expression(0)?;
            if !self.eat(";") || *self.peek() == Token::End {
                break node;
            }
            statements.push(Statement::Discard(node));
        };
        self.locals.truncate(outer);
        Ok(if statements.is_empty() { result } else { Node::Block(statements, Box::new(result)) })
    }

    fn braced_block(&mut self) -> Result<Node> {
        self.expect("{")?;
        let node = self.block()?;
        self.expect("}").map(|()| node)
    }

    /// An expression whose operators bind at least as tightly as `floor`.
    fn expression(&mut self, floor: u16) -> Result<Node> {
        if self.depth == MAX_DEPTH {
            return Err(ExprError::Limit("nesting"));
        }
        self.depth += 1;
        let node = match self.spelling(0) {
            "let" if floor == 0 => self.block(),
            "if" if floor == 0 => self.if_else(),
            _ if floor == 0 => self.operations(0).and_then(|condition| self.ternary(condition)),
            _ => self.operations(floor),
        };
        self.depth -= 1;
        node
    }

    fn if_else(&mut self) -> Result<Node> {
        self.expect("if")?;
        let condition = self.expression(0)?;
        let then = self.braced_block()?;
        self.expect("else")?;
        let otherwise = if self.spelling(0) == "if" { self.expression(0)? } else { self.braced_block()? };
        Ok(Node::If(Box::new([condition, then, otherwise])))
    }

    fn ternary(&mut self, condition: Node) -> Result<Node> {
        if !self.eat("?") {
            return Ok(condition);
        }
        // `a ?: b` gives `a` only when that is true.
        let then = if self.spelling(0) == ":" { Node::Literal(true.into()) } else { self.expression(0)? };
        self.expect(":")?;
        Ok(Node::If(Box::new([condition, then, self.expression(0)?])))
    }

    fn operations(&mut self, floor: u16) -> Result<Node> {
        let fold =
            |first, rest: Vec<_>| if rest.is_empty() { first } else { Node::Fold(Box::new(first), rest) };
        let mut first = self.operand()?;
        let mut rest: Vec<(Operator, Node)> = Vec::new();
        loop {
            if floor == 0 && self.eat("|") {
                first = self.pipe(fold(first, std::mem::take(&mut rest)))?;
                continue;
            }
            let Some((operator, precedence)) = self.operator().filter(|(_, precedence)| *precedence >= floor)
            else {
                return Ok(fold(first, rest));
            };
            let operator = match (rest.last().map(|(previous, _)| *previous), operator) {
                (Some(Operator::Coalesce), next) if next != Operator::Coalesce => {
                    return Err(self.error("`??` needs parentheses when it is mixed with other operators"));
                }
                (Some(Operator::Binary(a) | Operator::Chained(a)), Operator::Binary(b))
                    if a.orders() && b.orders() =>
                {
                    Operator::Chained(b)
                }
                _ => operator,
            };
            self.at += if matches!(operator, Operator::Negated(_)) { 2 } else { 1 };
            let groups_left = operator != Operator::Binary(Binary::Power);
            rest.push((operator, self.expression(precedence + u16::from(groups_left))?));
        }
    }

    /// The operator that comes next, and its precedence.
    fn operator(&self) -> Option<(Operator, u16)> {
        let binary = |binary: Binary| (Operator::Binary(binary), binary.precedence());
        match self.spelling(0) {
            "or" | "||" => Some((Operator::Or, 10)),
            "and" | "&&" => Some((Operator::And, 15)),
            "??" => Some((Operator::Coalesce, 500)),
            "=~" if self.dialect == Dialect::Filter => Some(binary(Binary::Matches)),
            "not" if matches!(self.ahead(1).0, Token::Word(_)) => Binary::spelled(self.spelling(1))
                .map(|negated| (Operator::Negated(negated), negated.precedence())),
            other => Binary::spelled(other).map(binary),
        }
    }

    fn pipe(&mut self, input: Node) -> Result<Node> {
        self.pipes += 1;
        if self.pipes > MAX_PIPES {
            return Err(ExprError::Limit("pipes"));
        }
        let name = self.word()?;
        self.call(name, vec![input])
    }

    fn operand(&mut self) -> Result<Node> {
        let (unary, precedence) = match self.spelling(0) {
            "not" | "!" => (Unary::Not, 50),
            "-" => (Unary::Minus, 90),
            "+" => (Unary::Plus, 90),
            _ => return self.primary().and_then(|base| self.postfix(base)),
        };
        self.at += 1;
        Ok(Node::Unary(unary, Box::new(self.expression(precedence)?)))
    }

    fn primary(&mut self) -> Result<Node> {
        let token = self.peek().clone();
        self.at += 1;
        Ok(match token {
            Token::Int(int) => Node::Literal(int.into()),
            Token::Float(float) => Node::Literal(float.into()),
            Token::Text(text) => Node::Literal(text.into()),
            Token::Word(word) if !RESERVED.contains(&word) => return self.named(word),
            Token::Pointer("") if self.predicates > 0 => Node::Pointer(Pointer::Element),
            Token::Pointer("index") if self.predicates > 0 => Node::Pointer(Pointer::Index),
            Token::Pointer("acc") if self.predicates > 0 => Node::Pointer(Pointer::Accumulator),
            Token::Symbol("@") if self.dialect == Dialect::Filter => Node::Pointer(Pointer::Element),
            Token::Symbol(".") if self.predicates > 0 => {
                self.at -= 1;
                Node::Pointer(Pointer::Element)
            }
            Token::Symbol("::") => return self.word().and_then(|name| self.call(name, Vec::new())),
            Token::Symbol("(") => {
                let inner = self.block()?;
                self.expect(")")?;
                inner
            }
            Token::Symbol("[") => Node::List(self.separated("]", |parser| parser.expression(0))?),
            Token::Symbol("{") => Node::Map(self.separated("}", Self::pair)?),
            _ => {
                self.at -= 1;
                return Err(self.unexpected());
            }
        })
    }

    fn named(&mut self, word: &'s str) -> Result<Node> {
        if let Some(index) = self.locals.iter().rposition(|local| *local == word) {
            return Ok(Node::Local(index));
        }
        Ok(match word {
            "true" | "false" => Node::Literal((word == "true").into()),
            "nil" => Node::Literal(Value::Nil),
            "null" if self.dialect == Dialect::Filter => Node::Literal(Value::Nil),
            _ if self.dialect == Dialect::Filter => {
                return Err(self.error(format!("`{}` needs quotes", excerpt(word))));
            }
            "sprig" => return self.call(word, Vec::new()),
            _ if self.spelling(0) == "(" => return self.call(word, Vec::new()),
            _ => Node::Variable(word.to_owned(), Vec::new()),
        })
    }

    /// Items up to and including `close`. A comma may follow the last.
    fn separated<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }

    fn pair(&mut self) -> Result<(Node, Node)> {
        let key = match self.peek() {
            Token::Word(_) => Node::Literal(self.word()?.into()),
            _ => self.expression(1)?,
        };
        self.expect(":")?;
        Ok((key, self.expression(0)?))
    }

    /// `arguments` holds what a pipe passes in.
    fn call(&mut self, name: &str, mut arguments: Vec<Node>) -> Result<Node> {
        if self.dialect == Dialect::Expr
            && let Some(kind) = Loop::named(name)
        {
            self.arguments(&mut arguments, Some(1))?;
            self.check_count(name, &kind.arity(), arguments.len())?;
            return Ok(Node::Loop(kind, arguments));
        }
        let function = if name == "sprig" {
            self.expect(".")?;
            let name = self.word()?;
            self.supported(sprig::find(name), "sprig.", name)?
        } else {
            self.supported(builtins::find(name), "", name)?
        };
        self.arguments(&mut arguments, None)?;
        self.check_count(function.name, &function.arity, arguments.len())?;
        Ok(Node::Call(function, arguments))
    }

    fn supported(
        &self,
        found: Option<&'static Function>,
        prefix: &str,
        name: &str,
    ) -> Result<&'static Function> {
        if self.dialect == Dialect::Expr
            && let Some(function) = found
        {
            return Ok(function);
        }
        // Any method that Go exports can be called in Argo.
        let in_argo = (prefix == "." && name.starts_with(char::is_uppercase))
            || (prefix == "sprig." && sprig::UNSUPPORTED.contains(&name));
        let error = if in_argo { ExprError::Unsupported } else { ExprError::UnknownFunction };
        Err(error(format!("{prefix}{}", excerpt(name))))
    }

    fn arguments(&mut self, arguments: &mut Vec<Node>, predicate_at: Option<usize>) -> Result<()> {
        self.expect("(")?;
        let mut position = arguments.len();
        arguments.extend(self.separated(")", |parser| {
            position += 1;
            if predicate_at == Some(position - 1) { parser.predicate() } else { parser.expression(0) }
        })?);
        Ok(())
    }

    fn predicate(&mut self) -> Result<Node> {
        self.predicates += 1;
        // expr itself takes every brace here for a block, but `{name:` can only open a map.
        let braced = self.spelling(0) == "{" && self.spelling(2) != ":";
        let body = if braced { self.braced_block() } else { self.expression(0) };
        self.predicates -= 1;
        body
    }

    fn check_count(&self, name: &str, arity: &RangeInclusive<usize>, count: usize) -> Result<()> {
        let expected = match (*arity.start(), *arity.end()) {
            _ if arity.contains(&count) => return Ok(()),
            (least, function::MANY) => format!("at least {least}"),
            (least, most) if least == most => least.to_string(),
            (least, most) => format!("{least} to {most}"),
        };
        Err(ExprError::Arity(format!("{name} takes {expected} arguments, not {count}")))
    }

    fn postfix(&mut self, base: Node) -> Result<Node> {
        let mut links = Vec::new();
        loop {
            let optional = self.eat("?.");
            let access = if self.eat("[") {
                self.index()?
            } else if optional || self.eat(".") {
                self.member()?
            } else {
                break;
            };
            links.push(Link { access, optional });
        }
        Ok(match base {
            Node::Variable(root, mut known) => {
                known.append(&mut links);
                match known.first().and_then(Link::static_key) {
                    Some(name) if root == "$env" => Node::Variable(name.to_owned(), known.split_off(1)),
                    _ => Node::Variable(root, known),
                }
            }
            _ if links.is_empty() => base,
            _ => Node::Chain(Box::new(base), links),
        })
    }

    fn member(&mut self) -> Result<Access> {
        let name = self.word()?;
        if self.dialect == Dialect::Filter && name == "length" {
            return Ok(Access::Method(&jsonpath::LENGTH, Vec::new()));
        }
        if self.spelling(0) != "(" {
            return Ok(Access::Key(Node::Literal(name.into())));
        }
        let method =
            self.supported(METHODS.iter().find_map(|table| function::find(table, name)), ".", name)?;
        let mut arguments = Vec::new();
        self.arguments(&mut arguments, None)?;
        self.check_count(name, &method.arity, arguments.len())?;
        Ok(Access::Method(method, arguments))
    }

    fn index(&mut self) -> Result<Access> {
        let from = if self.spelling(0) == ":" { None } else { Some(self.expression(0)?) };
        let access = match (self.eat(":"), from) {
            (false, Some(key)) => Access::Key(key),
            (_, from) if self.spelling(0) == "]" => Access::Slice(from, None),
            (_, from) => Access::Slice(from, Some(self.expression(0)?)),
        };
        self.expect("]").map(|()| access)
    }
}
