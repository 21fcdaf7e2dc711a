//! What one evaluation may use: its scope, a budget, and a stream of random numbers.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use jiff::Zoned;
use jiff::tz::TimeZone;
use regex::Regex;

use super::value::{VALUE_BYTES, Value};
use super::{ExprError, Result};
use crate::gofmt;
use crate::scope::Scope;
use crate::seed::Seed;

/// Enough for a predicate of thirty nodes over each of 150,000 items.
const MAX_STEPS: usize = 5_000_000;

/// Bytes read or built. Nothing is refunded, so this bounds both time and memory.
const MAX_BYTES: usize = 512 << 20;

/// A little deeper than the JSON parser goes.
const MAX_VALUE_DEPTH: usize = 144;

/// What a compiled pattern is taken to cost.
const REGEX_BYTES: usize = 512 << 10;

/// The work that is left. Several evaluations may share one, so that a text cannot multiply the
/// limits by holding many expressions.
pub(crate) struct Budget {
    steps: Cell<usize>,
    bytes: Cell<usize>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { steps: Cell::new(MAX_STEPS), bytes: Cell::new(MAX_BYTES) }
    }
}

fn deduct(left: &Cell<usize>, amount: usize, limit: &'static str) -> Result<()> {
    left.get().checked_sub(amount).map(|rest| left.set(rest)).ok_or(ExprError::Limit(limit))
}

/// Tells an expression from the others that are evaluated in its scope.
#[derive(Clone, Copy, Default)]
pub(super) struct Occurrence<'s> {
    pub source: &'s str,
    /// How many expressions come before it in its text.
    pub index: u64,
}

pub(super) struct Context<'s> {
    pub scope: &'s dyn Scope,
    budget: &'s Budget,
    occurrence: Occurrence<'s>,
    seed: Option<Seed>,
    draws: u64,
    patterns: HashMap<String, Rc<Regex>>,
}

impl<'s> Context<'s> {
    pub fn new(scope: &'s dyn Scope, budget: &'s Budget, occurrence: Occurrence<'s>) -> Self {
        Self { scope, budget, occurrence, seed: None, draws: 0, patterns: HashMap::new() }
    }

    pub fn step(&mut self) -> Result<()> {
        self.steps(1)
    }

    pub fn steps(&mut self, count: usize) -> Result<()> {
        deduct(&self.budget.steps, count, "steps")
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        deduct(&self.budget.bytes, bytes, "memory")
    }

    /// Checks, before something is built that may dwarf its inputs, that it could be paid for.
    pub fn afford(&self, count: usize, bytes_each: usize) -> Result<()> {
        if count.saturating_mul(bytes_each) <= self.budget.bytes.get() {
            Ok(())
        } else {
            Err(ExprError::Limit("memory"))
        }
    }

    /// Pays for a value that has just been built.
    pub fn keep(&mut self, value: Value) -> Result<Value> {
        self.spend(value.bytes())?;
        if value.depth() <= MAX_VALUE_DEPTH { Ok(value) } else { Err(ExprError::Limit("nesting")) }
    }

    /// Collects a list, and gives up as soon as it could not be paid for.
    pub fn list<T: Into<Value>>(&self, items: impl Iterator<Item = T>) -> Result<Value> {
        self.afford(items.size_hint().0, VALUE_BYTES)?;
        let mut bytes = 0_usize;
        let checked = items.map(Into::into).map(|item: Value| {
            bytes = bytes.saturating_add(item.bytes());
            self.afford(1, bytes).map(|()| item)
        });
        checked.collect()
    }

    pub fn regex(&mut self, pattern: &str) -> Result<Rc<Regex>> {
        if let Some(regex) = self.patterns.get(pattern) {
            return Ok(regex.clone());
        }
        self.spend(REGEX_BYTES)?;
        let regex = Rc::new(gofmt::compile_regex(pattern).map_err(ExprError::Eval)?);
        self.patterns.insert(pattern.to_owned(), regex.clone());
        Ok(regex)
    }

    pub fn now(&self) -> Zoned {
        gofmt::timestamp(self.scope.now()).to_zoned(TimeZone::UTC)
    }

    /// A function of the scope's seed, the place and the number of earlier draws, and of nothing else.
    pub fn random(&mut self) -> u64 {
        let Occurrence { source, index } = self.occurrence;
        self.draws += 1;
        let seed =
            self.seed.get_or_insert_with(|| self.scope.random_seed().at(source).at(index.to_be_bytes()));
        seed.number(self.draws)
    }
}
