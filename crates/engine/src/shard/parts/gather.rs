//! A loop's aggregates: the outputs of its Succeeded items, in their order, read a page at a time.
//! Only those that something reads are gathered.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;
use tiphys_lang::gofmt;
use tiphys_model::{Node, OutputsRead, Parameter, Phase, Text, Values};

use crate::Error;
use crate::error::Result;

/// Twice what one step may give, and well inside what both databases store in one value.
pub const MAX_BYTES: usize = 128 << 20;

/// What the pages so far have given. It is not stored: after a load the reading starts again.
#[derive(Debug, Default)]
pub struct Gathered {
    /// The index at which the next page begins.
    next: u32,
    results: List,
    /// One map for each item.
    parameters: List,
    by_name: BTreeMap<String, Vec<Text>>,
    /// Of all in `by_name`, as JSON strings.
    named_bytes: usize,
}

/// The text of a JSON list, less its closing bracket.
#[derive(Debug, Default)]
struct List(String);

impl List {
    fn push(&mut self, json: &str) {
        self.0.push(if self.0.is_empty() { '[' } else { ',' });
        self.0.push_str(json);
    }

    fn finish(self) -> String {
        if self.0.is_empty() { "[]".into() } else { self.0 + "]" }
    }
}

impl Gathered {
    pub fn next_index(&self) -> u32 {
        self.next
    }

    pub fn add_page(&mut self, page: &[Node], read: &OutputsRead) -> Result<()> {
        if let Some(last) = page.last().and_then(|item| item.path.index()) {
            self.next = last + 1;
        }
        let mut succeeded = page.iter().filter(|item| item.phase == Phase::Succeeded);
        succeeded.try_for_each(|item| self.add(&item.data.outputs, read))
    }

    /// The loop's outputs, and the list that has a map of each item's parameters.
    pub fn finish(self) -> (Values, String) {
        let lists = self.by_name.into_iter().map(|(name, values)| Parameter::new(name, list_of(values)));
        let result = Some(self.results.finish().into());
        (Values { parameters: lists.collect(), result, ..Values::default() }, self.parameters.finish())
    }

    fn add(&mut self, outputs: &Values, read: &OutputsRead) -> Result<()> {
        if read.result
            && let Some(result) = &outputs.result
        {
            self.results.push(&as_item(result));
        }
        for parameter in outputs.parameters.iter().filter(|parameter| read.has_parameter(&parameter.name)) {
            let value = parameter.value.clone().unwrap_or_default();
            self.named_bytes += gofmt::to_json(&value.as_str().into()).len() + 1;
            self.by_name.entry(parameter.name.clone()).or_default().push(value);
        }
        if read.all_parameters && !outputs.parameters.is_empty() {
            let values = outputs
                .parameters
                .iter()
                .map(|it| (it.name.as_str(), it.value.as_deref().unwrap_or_default()));
            self.parameters.push(&gofmt::to_json(&values.collect()));
        }
        if self.results.0.len().max(self.parameters.0.len()).max(self.named_bytes) > MAX_BYTES {
            return Err(Error::PastLimit(format!(
                "the items' outputs add up to more than the limit of {} MiB: use artifacts",
                MAX_BYTES >> 20
            )));
        }
        Ok(())
    }
}

/// A result keeps its text. Argo fails the run on one that is not JSON, and a string loses nothing.
fn as_item(result: &str) -> String {
    match serde_json::from_str::<&RawValue>(result) {
        Ok(json) => gofmt::compact(json.get()),
        Err(_) => gofmt::to_json(&result.into()),
    }
}

/// A JSON list of the values: as strings, unless all are JSON objects or lists. Argo parses those and
/// writes them again, so their keys come out sorted and their long integers rounded.
fn list_of(values: Vec<Text>) -> String {
    let list = |read: fn(&str) -> Option<Value>| {
        let mut list = List::default();
        for value in &values {
            list.push(&gofmt::to_json(&read(value)?));
        }
        Some(list.finish())
    };
    let embedded = |text: &str| gofmt::parse_json(text).filter(|v| v.is_object() || v.is_array());
    list(embedded).or_else(|| list(|text| Some(text.into()))).unwrap_or_default()
}
