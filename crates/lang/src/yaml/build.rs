//! Builds values from the parser's events, with anchors, merge keys and the limits on both.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Marker, Parser, ScalarStyle, ScanError};

use super::{Inner, LineColumn, MAX_ALIAS_BYTES, MAX_DEPTH, Mark, Problem, scalar};

/// What a value costs besides its text.
const VALUE_BYTES: usize = 32;
/// Anchors inside anchors are each a copy too.
const MAX_ANCHOR_BYTES: usize = 4 * MAX_ALIAS_BYTES;

const TAG_IN_MAP: &str = "a key must be text: if this is a {{ }} tag, put it in quotes";

pub(super) fn documents(text: &str) -> Result<Vec<(Value, Mark)>, Problem> {
    let mut builder = Builder::default();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| syntax_problem(text, &error))?;
        let place = place(&span.start);
        builder.handle(event, place).map_err(|message| Problem::new(place, message))?;
    }
    Ok(builder.documents)
}

fn place(marker: &Marker) -> LineColumn {
    LineColumn { line: marker.line() as u32, column: marker.col() as u32 + 1 }
}

fn syntax_problem(text: &str, error: &ScanError) -> Problem {
    let place = place(error.marker());
    let line = text.lines().nth(place.line.saturating_sub(1) as usize).unwrap_or_default();
    let indent = &line[..line.len() - line.trim_start().len()];
    let cause = error.info();
    let message = if indent.contains('\t') {
        "this line is indented with a tab, and YAML allows only spaces".to_owned()
    } else if line.starts_with("```") {
        "this line is a Markdown fence, and not part of the manifest: remove it".to_owned()
    } else if cause.contains("recursion limit") {
        too_deep()
    } else {
        format!("invalid YAML: {cause}{}", lookalike(text, place))
    };
    Problem::new(place, message)
}

/// The parser takes these for plain text, and so fails only on a later line.
fn lookalike(text: &str, failure: LineColumn) -> String {
    let cause = |(line, number): (&str, u32)| match line.trim_start_matches(' ') {
        rest if rest.starts_with("//") => {
            Some(format!(" (line {number} starts with //, but a comment starts with #)"))
        }
        rest if rest.starts_with('\u{a0}') || rest.contains(":\u{a0}") => {
            Some(format!(" (line {number} has a no-break space, U+00A0, where YAML needs a plain space)"))
        }
        _ => None,
    };
    let nearby = text.lines().zip(1..=failure.line).skip(failure.line.saturating_sub(3) as usize);
    nearby.filter_map(cause).last().unwrap_or_default()
}

fn too_deep() -> String {
    format!("the document is nested deeper than the limit of {MAX_DEPTH} levels")
}

/// A finished value, with what a copy of it would cost.
#[derive(Clone)]
struct Built {
    value: Value,
    bytes: usize,
    depth: usize,
}

/// A list or map that has not ended yet.
struct Open {
    members: Members,
    place: LineColumn,
    anchor: usize,
    bytes: usize,
    depth: usize,
}

enum Members {
    List(Vec<Value>, Vec<Mark>),
    Map(Map<String, Value>, BTreeMap<String, Mark>, Option<Key>),
}

/// A key that waits for its value.
enum Key {
    Text(String, LineColumn),
    Merge,
}

#[derive(Default)]
struct Builder {
    documents: Vec<(Value, Mark)>,
    open: Vec<Open>,
    anchors: HashMap<usize, Built>,
    alias_bytes: usize,
    anchor_bytes: usize,
}

impl Builder {
    fn handle(&mut self, event: Event<'_>, place: LineColumn) -> Result<(), String> {
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let plain = matches!(style, ScalarStyle::Plain { .. });
                if plain
                    && value == "<<"
                    && let Some(key) = self.awaited_key()
                {
                    *key = Some(Key::Merge);
                    return Ok(());
                }
                let tag =
                    tag.as_ref().map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:").unwrap_or_default());
                let bytes = VALUE_BYTES + value.len();
                let resolved = scalar::resolve(&value, plain, tag.as_deref())?;
                let is_rewritten = scalar::text(&resolved).is_some_and(|text| text != value);
                let inner = if is_rewritten { Inner::Rewritten } else { Inner::None };
                self.add(Built { value: resolved, bytes, depth: 0 }, Mark { place, inner }, anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let built = self.expand(anchor_id)?;
                self.add(built, Mark::leaf(place), 0)
            }
            Event::SequenceStart { anchor_id, .. } => {
                self.begin(Members::List(Vec::new(), Vec::new()), place, anchor_id)
            }
            Event::MappingStart { anchor_id, .. } => {
                self.begin(Members::Map(Map::new(), BTreeMap::new(), None), place, anchor_id)
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => self.end(),
            _ => Ok(()),
        }
    }

    fn awaited_key(&mut self) -> Option<&mut Option<Key>> {
        match &mut self.open.last_mut()?.members {
            Members::Map(_, _, key @ None) => Some(key),
            _ => None,
        }
    }

    fn begin(&mut self, members: Members, place: LineColumn, anchor: usize) -> Result<(), String> {
        if self.awaited_key().is_some() {
            return Err(TAG_IN_MAP.to_owned());
        }
        if self.open.len() == MAX_DEPTH {
            return Err(too_deep());
        }
        self.open.push(Open { members, place, anchor, bytes: VALUE_BYTES, depth: 1 });
        Ok(())
    }

    fn end(&mut self) -> Result<(), String> {
        let Some(Open { members, place, anchor, bytes, depth }) = self.open.pop() else { return Ok(()) };
        let (value, inner) = match members {
            Members::List(items, marks) => (Value::Array(items), Inner::List(marks)),
            Members::Map(members, marks, _) => (Value::Object(members), Inner::Map(marks)),
        };
        self.add(Built { value, bytes, depth }, Mark { place, inner }, anchor)
    }

    fn expand(&mut self, anchor: usize) -> Result<Built, String> {
        let built = self.anchors.get(&anchor).ok_or("this alias is inside the value that it names")?;
        self.alias_bytes += built.bytes;
        if self.alias_bytes > MAX_ALIAS_BYTES {
            return Err(format!("aliases expand to more than the limit of {} MiB", MAX_ALIAS_BYTES >> 20));
        }
        if self.open.len() + built.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        Ok(built.clone())
    }

    fn add(&mut self, built: Built, mark: Mark, anchor: usize) -> Result<(), String> {
        if anchor != 0 {
            self.anchor_bytes += built.bytes;
            if self.anchor_bytes > MAX_ANCHOR_BYTES {
                return Err(format!("anchors hold more than the limit of {} MiB", MAX_ANCHOR_BYTES >> 20));
            }
            self.anchors.insert(anchor, built.clone());
        }
        let Some(parent) = self.open.last_mut() else {
            self.documents.push((built.value, mark));
            return Ok(());
        };
        parent.bytes += built.bytes;
        parent.depth = parent.depth.max(built.depth + 1);
        match &mut parent.members {
            Members::List(items, marks) => {
                items.push(built.value);
                marks.push(mark);
            }
            Members::Map(members, marks, key) => match key.take() {
                None => {
                    let text = crate::field::scalar(&built.value).ok_or("a key must be text")?;
                    *key = Some(Key::Text(text, mark.place));
                }
                Some(Key::Text(key, place)) => {
                    marks.insert(key.clone(), Mark { place, inner: mark.inner });
                    members.insert(key, built.value);
                }
                Some(Key::Merge) => merge(members, marks, built.value, mark.place)?,
            },
        }
        Ok(())
    }
}

/// As in kubectl, `<<` overrides the keys before it, and of several maps the first wins.
fn merge(
    members: &mut Map<String, Value>,
    marks: &mut BTreeMap<String, Mark>,
    value: Value,
    place: LineColumn,
) -> Result<(), String> {
    let sources = if let Value::Array(sources) = value { sources } else { vec![value] };
    for source in sources.into_iter().rev() {
        let Value::Object(source) = source else { return Err("<< needs a map or a list of maps".to_owned()) };
        marks.extend(source.keys().map(|key| (key.clone(), Mark::leaf(place))));
        members.extend(source);
    }
    Ok(())
}
