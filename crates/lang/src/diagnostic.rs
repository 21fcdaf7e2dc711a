//! What is wrong with a manifest, and where.

use std::fmt;

use crate::field::{Field, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Error,
    Warning,
}

/// A place in a file. Lines and columns count characters from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub file: String,
    pub line: u32,
    pub column: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub severity: Severity,
    pub field: Field,
    pub message: String,
    /// Set when a file could not be read. For the rest, ask [`crate::yaml::Document::locate`].
    pub position: Option<Position>,
    /// The field is one that Argo does not know. Its CLI refuses that, and its controller passes over it.
    pub is_unknown_field: bool,
}

impl Diagnostic {
    pub fn error(field: &Field, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            field: field.clone(),
            message: message.into(),
            position: None,
            is_unknown_field: false,
        }
    }

    pub fn warning(field: &Field, message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(field, message) }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(position) = &self.position {
            write!(f, "{position}: ")?;
        }
        match self.field.origin() {
            Origin::Subject => {}
            Origin::Defaults => write!(f, "workflowDefaults: ")?,
            Origin::Library(object) => write!(f, "{:?} {}: ", object.kind, object.name)?,
        }
        if !self.field.is_root() {
            write!(f, "{}: ", self.field)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Diagnostic {}

/// Users' text for a message: in quotes, escaped, and cut short if it is long.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(160) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// `; did you mean "x"?` for the candidate that is nearest to `word`, or nothing if none is near.
pub(crate) fn suggestion<S: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = S>) -> String {
    // The bounds keep a manifest with thousands of wrong names quick to refuse.
    const MAX_CANDIDATES: usize = 2000;
    const MAX_BYTES: usize = 128;
    if word.len() > MAX_BYTES {
        return String::new();
    }
    let word = word.to_lowercase();
    let allowed = (word.len() / 3).clamp(1, 3);
    let near = candidates
        .into_iter()
        .take(MAX_CANDIDATES)
        .filter(|candidate| candidate.as_ref().len().abs_diff(word.len()) <= allowed)
        .map(|candidate| (strsim::osa_distance(&word, &candidate.as_ref().to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= allowed && *distance < word.len())
        .min_by_key(|(distance, _)| *distance);
    near.map(|(_, candidate)| format!("; did you mean {:?}?", candidate.as_ref())).unwrap_or_default()
}
