//! Reads manifests as kubectl does, and remembers where each field was written.

mod build;
mod encoding;
mod scalar;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::diagnostic::{Diagnostic, Position};
use crate::field::{Field, Step};

/// Twenty times what Kubernetes stores in one object, so that `tiphys run` can take more.
pub const MAX_FILE_BYTES: usize = 32 << 20;
/// Below the 128 levels that serde_json reads back, with room for the records that wrap a manifest.
pub const MAX_DEPTH: usize = 100;
/// What the aliases of one file may add to it, counting 32 bytes for each value besides its text.
pub const MAX_ALIAS_BYTES: usize = 64 << 20;

/// One object of a file.
#[derive(Clone, Debug)]
pub struct Document {
    pub file: String,
    pub value: Value,
    marks: Mark,
}

impl Document {
    /// Where `field` is written, or else the nearest field around it that is.
    pub fn locate(&self, field: &Field) -> Position {
        let mut mark = &self.marks;
        for step in field.steps() {
            let inner = match (step, &mark.inner) {
                (Step::Key(key), Inner::Map(marks)) => marks.get(key.as_ref()),
                (Step::Index(index), Inner::List(marks)) => marks.get(*index),
                _ => None,
            };
            let Some(inner) = inner else { break };
            mark = inner;
        }
        Position { file: self.file.clone(), line: mark.place.line, column: mark.place.column }
    }

    /// A warning for each parameter and item that a step gets otherwise than it is written.
    pub fn rewritten_values(&self) -> Vec<Diagnostic> {
        let mut found = Vec::new();
        self.marks.find_rewritten(&self.value, &Field::default(), false, &mut found);
        found
    }
}

#[derive(Clone, Copy, Debug)]
struct LineColumn {
    line: u32,
    column: u32,
}

impl LineColumn {
    const START: Self = Self { line: 1, column: 1 };
}

/// The places of a value and its members. A map's member is placed at its key.
#[derive(Clone, Debug)]
struct Mark {
    place: LineColumn,
    inner: Inner,
}

#[derive(Clone, Debug)]
enum Inner {
    None,
    /// A number or a boolean whose text does not survive, such as `3.10` or `no`.
    Rewritten,
    List(Vec<Mark>),
    Map(BTreeMap<String, Mark>),
}

impl Mark {
    fn leaf(place: LineColumn) -> Self {
        Self { place, inner: Inner::None }
    }

    fn find_rewritten(&self, value: &Value, field: &Field, is_text: bool, found: &mut Vec<Diagnostic>) {
        match &self.inner {
            Inner::Rewritten if is_text => {
                let text = scalar::text(value).unwrap_or_default();
                found
                    .push(Diagnostic::warning(field, format!("YAML reads this as {text}: put it in quotes")));
            }
            Inner::List(marks) => {
                for (index, mark) in marks.iter().enumerate() {
                    mark.find_rewritten(&value[index], &field.index(index), is_text, found);
                }
            }
            Inner::Map(marks) => {
                for (key, mark) in marks.iter().filter(|(key, _)| *key != "status") {
                    let is_text = is_text || matches!(key.as_str(), "parameters" | "withItems");
                    mark.find_rewritten(&value[key], &field.key(key.clone()), is_text, found);
                }
            }
            _ => {}
        }
    }
}

struct Problem {
    place: LineColumn,
    message: String,
}

impl Problem {
    fn new(place: LineColumn, message: impl Into<String>) -> Self {
        Self { place, message: message.into() }
    }
}

/// The objects in a file of YAML or JSON. Empty documents are left out, and a `List` gives its items.
pub fn parse(file: &str, bytes: &[u8]) -> Result<Vec<Document>, Diagnostic> {
    let read = encoding::decode(bytes).and_then(|text| read(&text));
    let mut pending = read.map_err(|Problem { place, message }| Diagnostic {
        position: Some(Position { file: file.to_owned(), line: place.line, column: place.column }),
        ..Diagnostic::error(&Field::default(), message)
    })?;
    pending.reverse();
    let mut documents = Vec::new();
    while let Some((mut value, marks)) = pending.pop() {
        let is_list = value["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        if is_list && value.get("items").is_some_and(|items| items.is_array() || items.is_null()) {
            let Value::Array(items) = value["items"].take() else { continue };
            let place = marks.place;
            let marks = item_marks(marks).into_iter().chain(std::iter::repeat(Mark::leaf(place)));
            pending.extend(items.into_iter().zip(marks).collect::<Vec<_>>().into_iter().rev());
        } else if !value.is_null() {
            documents.push(Document { file: file.to_owned(), value, marks });
        }
    }
    Ok(documents)
}

/// The one value in a piece of YAML or JSON, such as a `podSpecPatch`. Empty text gives `null`.
pub fn parse_value(text: &str) -> Result<Value, String> {
    let describe = |Problem { place, message }| format!("line {}: {message}", place.line);
    let documents = encoding::decode(text.as_bytes()).and_then(|text| read(&text)).map_err(describe)?;
    let mut documents = documents.into_iter().filter(|(value, _)| !value.is_null());
    let first = documents.next().map(|(value, _)| value).unwrap_or_default();
    match documents.next() {
        Some((_, mark)) => Err(describe(Problem::new(mark.place, "expected one document, found a second"))),
        None => Ok(first),
    }
}

fn item_marks(list: Mark) -> Vec<Mark> {
    let Inner::Map(mut members) = list.inner else { return Vec::new() };
    match members.remove("items") {
        Some(Mark { inner: Inner::List(marks), .. }) => marks,
        _ => Vec::new(),
    }
}

/// JSON is read as YAML, which keeps its positions. What only JSON allows, such as one object
/// straight after another, gets a second try.
fn read(text: &str) -> Result<Vec<(Value, Mark)>, Problem> {
    build::documents(text).or_else(|problem| json_stream(text).ok_or(problem))
}

fn json_stream(text: &str) -> Option<Vec<(Value, Mark)>> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut documents, mut start, mut line) = (Vec::new(), 0, 1);
    let lines = |text: &str| text.matches('\n').count() as u32;
    while let Some(value) = stream.next() {
        let value = value.ok().filter(|value| value.is_object() && depth(value) <= MAX_DEPTH)?;
        let source = &text[start..stream.byte_offset()];
        let place = LineColumn { line: line + lines(source) - lines(source.trim_start()), column: 1 };
        documents.push((value, Mark::leaf(place)));
        (start, line) = (stream.byte_offset(), line + lines(source));
    }
    Some(documents)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
