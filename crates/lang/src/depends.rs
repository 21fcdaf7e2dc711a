//! The grammar of a task's `depends`: task names and their results under `&&`, `||`, `!` and brackets.

use tiphys_model::Phase;

use crate::diagnostic::{quoted, suggestion};
use crate::plan::{Depends, TaskResult};

/// Bounds the recursion here and wherever a `Depends` is walked. Long chains of operators stay flat.
const MAX_DEPTH: usize = 64;

const RESULTS: [(&str, TaskResult); 8] = [
    ("Succeeded", TaskResult::Is(Phase::Succeeded)),
    ("Failed", TaskResult::Is(Phase::Failed)),
    ("Errored", TaskResult::Is(Phase::Error)),
    ("Skipped", TaskResult::Is(Phase::Skipped)),
    ("Omitted", TaskResult::Is(Phase::Omitted)),
    ("Daemoned", TaskResult::Daemoned),
    ("AnySucceeded", TaskResult::AnySucceeded),
    ("AllFailed", TaskResult::AllFailed),
];

/// Parses `text`. `operand` says what a task's name stands for, with its result or bare.
pub(crate) fn parse<'t>(
    text: &'t str,
    operand: impl FnMut(&'t str, Option<TaskResult>) -> Depends,
) -> Result<Depends, String> {
    let mut parser = Parser { rest: text, operand };
    let depends = parser.any(0)?;
    if parser.rest.trim().is_empty() { Ok(depends) } else { Err(parser.expected("&& or ||")) }
}

struct Parser<'t, F> {
    rest: &'t str,
    operand: F,
}

impl<'t, F: FnMut(&'t str, Option<TaskResult>) -> Depends> Parser<'t, F> {
    fn any(&mut self, depth: usize) -> Result<Depends, String> {
        let mut parts = vec![self.all(depth)?];
        while self.eat("||") {
            parts.push(self.all(depth)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { Depends::Any(parts) })
    }

    fn all(&mut self, depth: usize) -> Result<Depends, String> {
        let mut parts = vec![self.one(depth)?];
        while self.eat("&&") {
            parts.push(self.one(depth)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { Depends::All(parts) })
    }

    fn one(&mut self, depth: usize) -> Result<Depends, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it is nested deeper than the limit of {MAX_DEPTH} levels"));
        }
        if self.eat("!") {
            return Ok(Depends::Not(Box::new(self.one(depth + 1)?)));
        }
        if self.eat("(") {
            let inner = self.any(depth + 1)?;
            return if self.eat(")") { Ok(inner) } else { Err(self.expected("a closing bracket")) };
        }
        let task = self.word().ok_or_else(|| self.expected("a task's name"))?;
        let result = if self.eat(".") { Some(self.result()?) } else { None };
        Ok((self.operand)(task, result))
    }

    fn result(&mut self) -> Result<TaskResult, String> {
        let word = self.word().ok_or_else(|| self.expected("a result, such as Succeeded"))?;
        let known = RESULTS.iter().find(|(name, _)| *name == word).map(|(_, result)| *result);
        known.ok_or_else(|| {
            format!("unknown task result {}{}", quoted(word), suggestion(word, RESULTS.map(|(name, _)| name)))
        })
    }

    fn word(&mut self) -> Option<&'t str> {
        let text = self.rest.trim_start();
        let is_letter = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
        self.rest = text.trim_start_matches(is_letter);
        // A task's name may hold tags.
        while let Some((_, after)) = self.rest.strip_prefix("{{").and_then(|tag| tag.split_once("}}")) {
            self.rest = after.trim_start_matches(is_letter);
        }
        Some(&text[..text.len() - self.rest.len()]).filter(|word| !word.is_empty())
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} before {}", quoted(rest)),
        }
    }
}
