//! A loop's aggregates: the outputs of its Succeeded items, in their order, read a page at a time.
//! Only those that something reads are gathered.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;
use tiphys_lang::gofmt;
use tiphys_model::{Node, OutputsRead, Parameter, Path, Phase, Text, Values, Var};

use super::tree::Tree;
use super::vars::ALL_PARAMETERS;

/// Twice what one step may give, and well inside what both databases store in one value.
pub(super) const MAX_BYTES: usize = 128 << 20;

/// What the pages so far have given. It is not stored: after a load the reading starts again.
#[derive(Debug, Default)]
pub(super) struct Gathered {
    /// The index at which the next page begins.
    pub next: u32,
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

/// Takes in the next page of the items of the fan-out at `path`. With the last, it gives the fan-out
/// its outputs and says so.
pub(super) fn take_in(
    tree: &mut Tree,
    path: &Path,
    page: Vec<Node>,
    read: &OutputsRead,
) -> Result<bool, String> {
    let mut gathered = tree.scratch(path).gathered.take().unwrap_or_default();
    let next = page.last().and_then(|item| item.path.index()).map(|last| last + 1);
    for item in page.into_iter().filter(|item| item.phase == Phase::Succeeded) {
        gathered.add(&item.data.outputs, read)?;
    }
    if let Some(next) = next.filter(|next| tree[path].fanout().is_some_and(|fanout| *next < fanout.len)) {
        gathered.next = next;
        tree.scratch(path).gathered = Some(gathered);
        return Ok(false);
    }
    let Gathered { results, parameters, by_name, .. } = *gathered;
    let lists = by_name.into_iter().map(|(name, values)| Parameter::new(name, list_of(values))).collect();
    tree.update_data(path, |data| {
        data.outputs =
            Values { parameters: lists, result: Some(results.finish().into()), ..Values::default() };
        data.vars.insert(ALL_PARAMETERS.into(), Var::text(parameters.finish()));
    });
    Ok(true)
}

impl Gathered {
    fn add(&mut self, outputs: &Values, read: &OutputsRead) -> Result<(), String> {
        if let Some(result) = outputs.result.as_ref().filter(|_| read.result) {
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
            return Err(format!(
                "the items' outputs add up to more than the limit of {} MiB: use artifacts",
                MAX_BYTES >> 20
            ));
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
