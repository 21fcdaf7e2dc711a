//! The functions that run a predicate over a list, such as `filter` and `map`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::ast::Node;
use super::eval::{Evaluator, Pointers};
use super::operators::{self, Binary};
use super::value::{Fields, Value};
use super::{Result, fail};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Loop {
    All,
    Any,
    None,
    One,
    Count,
    Filter,
    Find,
    FindIndex,
    FindLast,
    FindLastIndex,
    Map,
    Sum,
    GroupBy,
    SortBy,
    Reduce,
}

pub(super) const NAMES: &[(&str, Loop)] = &[
    ("all", Loop::All),
    ("any", Loop::Any),
    ("none", Loop::None),
    ("one", Loop::One),
    ("count", Loop::Count),
    ("filter", Loop::Filter),
    ("find", Loop::Find),
    ("findIndex", Loop::FindIndex),
    ("findLast", Loop::FindLast),
    ("findLastIndex", Loop::FindLastIndex),
    ("map", Loop::Map),
    ("sum", Loop::Sum),
    ("groupBy", Loop::GroupBy),
    ("sortBy", Loop::SortBy),
    ("reduce", Loop::Reduce),
];

impl Loop {
    pub fn named(name: &str) -> Option<Loop> {
        NAMES.iter().find(|(known, _)| *known == name).map(|(_, kind)| *kind)
    }

    pub fn arity(self) -> RangeInclusive<usize> {
        match self {
            Loop::Count | Loop::Sum => 1..=2,
            Loop::SortBy | Loop::Reduce => 2..=3,
            _ => 2..=2,
        }
    }

    pub fn run(self, evaluator: &mut Evaluator<'_, '_>, arguments: &[Node]) -> Result<Value> {
        let list = match evaluator.eval(&arguments[0])? {
            Value::List(list) => list,
            other => {
                let name = NAMES.iter().find(|(_, kind)| *kind == self).map_or("", |(name, _)| name);
                return fail(format!("{name}: expected an array, got {}", other.describe()));
            }
        };
        let extra = arguments.get(2).map(|node| evaluator.eval(node)).transpose()?;
        let mut pass = Pass { evaluator, items: &list, predicate: arguments.get(1) };
        let item = |index: Option<usize>| index.map(|index| &list[index]).into();
        let indexes = 0..list.len();
        match self {
            Loop::All => pass.first(indexes, false).map(|index| index.is_none().into()),
            Loop::Any => pass.first(indexes, true).map(|index| index.is_some().into()),
            Loop::None => pass.first(indexes, true).map(|index| index.is_none().into()),
            Loop::Find => pass.first(indexes, true).map(item),
            Loop::FindIndex => pass.first(indexes, true).map(Value::from),
            Loop::FindLast => pass.first(indexes.rev(), true).map(item),
            Loop::FindLastIndex => pass.first(indexes.rev(), true).map(Value::from),
            Loop::One => pass.matching().map(|items| (items.len() == 1).into()),
            Loop::Count => pass.matching().map(|items| items.len().into()),
            Loop::Filter => pass.matching().and_then(|items| pass.evaluator.cx.keep(items.into())),
            Loop::Map => pass.mapped().map(Value::from),
            Loop::Sum => pass.sum(),
            Loop::GroupBy => pass.groups(),
            Loop::SortBy => pass.sorted(extra),
            Loop::Reduce => pass.reduce(extra),
        }
    }
}

/// One run of a predicate over a list. Without a predicate, each item stands for itself.
struct Pass<'p, 'c, 's> {
    evaluator: &'p mut Evaluator<'c, 's>,
    items: &'p [Value],
    predicate: Option<&'p Node>,
}

impl Pass<'_, '_, '_> {
    fn visit(&mut self, index: usize, accumulator: Value) -> Result<Value> {
        let element = self.items[index].clone();
        match self.predicate {
            Some(predicate) => self.evaluator.eval_with(Pointers { element, index, accumulator }, predicate),
            None => self.evaluator.cx.step().map(|()| element),
        }
    }

    fn first(&mut self, indexes: impl Iterator<Item = usize>, wanted: bool) -> Result<Option<usize>> {
        for index in indexes {
            if self.visit(index, Value::Nil)?.condition()? == wanted {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    fn matching(&mut self) -> Result<Vec<Value>> {
        let mut kept = Vec::new();
        for (index, item) in self.items.iter().enumerate() {
            if self.visit(index, Value::Nil)?.condition()? {
                kept.push(item.clone());
            }
        }
        Ok(kept)
    }

    fn mapped(&mut self) -> Result<Vec<Value>> {
        let mut results = Vec::new();
        for index in 0..self.items.len() {
            let result = self.visit(index, Value::Nil)?;
            // Paid for as the list that it is about to be in, which is one level deeper.
            self.evaluator.cx.keep(std::slice::from_ref(&result).into())?;
            results.push(result);
        }
        Ok(results)
    }

    fn sum(&mut self) -> Result<Value> {
        self.mapped()?
            .iter()
            .try_fold(Value::Int(0), |total, term| Binary::Add.apply(self.evaluator.cx, &total, term))
    }

    fn groups(&mut self) -> Result<Value> {
        let mut groups = BTreeMap::<_, Vec<Value>>::new();
        for (key, item) in self.mapped()?.iter().zip(self.items) {
            groups.entry(key.to_key()).or_default().push(item.clone());
        }
        self.evaluator
            .cx
            .keep(groups.into_iter().map(|(key, group)| (key, group.into())).collect::<Fields>().into())
    }

    fn sorted(&mut self, order: Option<Value>) -> Result<Value> {
        let keyed = self.mapped()?.into_iter().zip(self.items.iter().cloned()).collect();
        operators::sort(keyed, order.as_ref().map_or("asc", |order| order.as_text().unwrap_or("")))
    }

    fn reduce(&mut self, initial: Option<Value>) -> Result<Value> {
        let start = usize::from(initial.is_none());
        let Some(initial) = initial.or_else(|| self.items.first().cloned()) else {
            return fail("reduce: an empty array needs an initial value");
        };
        (start..self.items.len()).try_fold(initial, |accumulator, index| self.visit(index, accumulator))
    }
}
