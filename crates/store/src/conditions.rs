//! A `WHERE` clause that is put together from a user's filters. Their values are always bound.

use crate::sql::{Param, Sql, Value, sql};

pub(crate) struct Conditions {
    text: String,
    values: Vec<Value>,
}

struct Bound(Value);

impl Param for Bound {
    const NULL: Value = Value::Int(None);

    fn value(self) -> Value {
        self.0
    }
}

impl Conditions {
    pub fn new(first: &str) -> Self {
        Self { text: first.into(), values: Vec::new() }
    }

    /// Binds a value, and answers with its placeholder.
    pub fn param(&mut self, value: impl Param) -> String {
        self.values.push(value.value());
        format!("${}", self.values.len())
    }

    /// The same for the inside of `IN (..)`.
    pub fn params(&mut self, values: impl IntoIterator<Item = impl Param>) -> String {
        values.into_iter().map(|value| self.param(value)).collect::<Vec<_>>().join(", ")
    }

    /// The same for `{in ..}`.
    pub fn ids(&mut self, ids: impl IntoIterator<Item = i64>) -> String {
        self.param(Bound(Value::Ints(ids.into_iter().collect())))
    }

    pub fn and(&mut self, condition: &str) {
        self.text += " AND ";
        self.text += condition;
    }

    /// Adds the condition if there is a value for its `?`.
    pub fn given(&mut self, condition: &str, value: Option<impl Param>) {
        if let Some(value) = value {
            let placeholder = self.param(value);
            self.and(&condition.replace('?', &placeholder));
        }
    }

    pub fn within(self, statement: impl FnOnce(&str) -> String) -> Sql {
        self.values.into_iter().fold(sql(statement(&self.text)), |query, value| query.bind(Bound(value)))
    }
}
