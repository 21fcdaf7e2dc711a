//! Text for terminals: colour, tables, numbers, and the one door through which users' text is printed.

use std::fmt::Write;
use std::io::IsTerminal;

use console::{Style, Term, measure_text_width, truncate_str};
use serde::Serialize;

/// Characters that a terminal would obey, or that reorder the text around them.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Users' text, made harmless and kept to one line.
pub fn plain(text: &str) -> String {
    escape(text, |c| is_unsafe(c).then(|| c.escape_default().to_string()))
}

/// Like [`plain`], for text whose tabs and line breaks matter.
pub fn verbatim(text: &str) -> String {
    escape(text, |c| (is_unsafe(c) && !matches!(c, '\t' | '\n')).then(|| c.escape_default().to_string()))
}

/// JSON leaves some control characters as they are. They occur only in strings, so escaping is safe.
pub fn json(value: &impl Serialize, pretty: bool) -> String {
    let text = if pretty { serde_json::to_string_pretty(value) } else { serde_json::to_string(value) };
    escape(&text.unwrap_or_default(), |c| {
        (is_unsafe(c) && c != '\n').then(|| format!("\\u{:04x}", u32::from(c)))
    }) + "\n"
}

fn escape(text: &str, replacement: impl Fn(char) -> Option<String>) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match replacement(c) {
            Some(escaped) => safe.push_str(&escaped),
            None => safe.push(c),
        }
    }
    safe
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    Good,
    Busy,
    Warning,
    Bad,
}

impl Tone {
    pub fn of_phase(phase: &str) -> Self {
        match phase {
            "Succeeded" => Self::Good,
            "Running" => Self::Busy,
            "Pending" => Self::Warning,
            "Failed" | "Error" => Self::Bad,
            _ => Self::Faint,
        }
    }
}

/// What standard output can show.
#[derive(Clone, Copy, Debug, Default)]
pub struct Screen {
    pub colour: bool,
    /// Rows and columns. `None` for a pipe or a file, where nothing is cut.
    pub size: Option<(usize, usize)>,
}

impl Screen {
    pub fn detect() -> Self {
        let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        if !std::io::stdout().is_terminal() || set("TERM").is_some_and(|term| term == "dumb") {
            return Self::default();
        }
        let (rows, columns) = Term::stdout().size();
        Self { colour: set("NO_COLOR").is_none(), size: Some((rows.into(), columns.into())) }
    }

    /// `text` is escaped here, so it may be anybody's.
    pub fn paint(&self, tone: Tone, text: &str) -> String {
        let style = Style::new().force_styling(self.colour);
        let style = match tone {
            Tone::Plain => style,
            Tone::Strong => style.bold(),
            Tone::Faint => style.dim(),
            Tone::Good => style.green(),
            Tone::Busy => style.cyan(),
            Tone::Warning => style.yellow(),
            Tone::Bad => style.red(),
        };
        if text.is_empty() { String::new() } else { style.apply_to(plain(text)).to_string() }
    }

    /// Cuts each line to the screen's width.
    pub fn clip(&self, text: &str) -> String {
        let columns = self.size.map_or(usize::MAX, |(_, columns)| columns);
        text.lines().flat_map(|line| [truncate_str(line, columns, "…"), "\n".into()]).collect()
    }

    /// Aligns painted cells under their headings. A heading that starts with `>` is aligned right.
    pub fn table(&self, headings: &[&str], rows: Vec<Vec<String>>) -> String {
        let head = headings.iter().map(|it| self.paint(Tone::Faint, it.trim_start_matches('>'))).collect();
        let rows: Vec<Vec<String>> = std::iter::once(head).chain(rows).collect();
        let width =
            |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
        let widths: Vec<usize> = (0..headings.len()).map(width).collect();
        let mut text = String::new();
        for row in &rows {
            let mut line = String::new();
            for ((cell, heading), width) in row.iter().zip(headings).zip(&widths) {
                let pad = " ".repeat(width - measure_text_width(cell));
                let _ = if heading.starts_with('>') {
                    write!(line, "{pad}{cell}  ")
                } else {
                    write!(line, "{cell}{pad}  ")
                };
            }
            text.extend([line.trim_end(), "\n"]);
        }
        text
    }
}

/// `1234567` as `1,234,567`.
pub fn number(value: u32) -> String {
    indicatif::HumanCount(value.into()).to_string()
}

/// `3 pods`, `1 pod`.
pub fn counted(value: u32, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

/// The two largest units: `45s`, `3m20s`, `2h05m`, `3d04h`.
pub fn span(seconds: i64) -> String {
    match seconds.max(0) {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{:02}h", s / 86_400, s / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b]0;title\x07\u{9b}2J\r\n\tb\u{202e}é";

    #[test]
    fn users_text_cannot_command_the_terminal() {
        assert_eq!(plain(HOSTILE), r"a\u{1b}]0;title\u{7}\u{9b}2J\r\n\tb\u{202e}é");
        assert_eq!(verbatim(HOSTILE), "a\\u{1b}]0;title\\u{7}\\u{9b}2J\\r\n\tb\\u{202e}é");
    }

    #[test]
    fn json_is_harmless_and_reads_back() {
        let text = json(&HOSTILE, false);
        assert!(!text.trim_end().contains(is_unsafe), "{text:?}");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }

    #[test]
    fn columns_align_whatever_the_colour_and_script() {
        let screen = Screen { colour: true, size: None };
        let rows = vec![vec![screen.paint(Tone::Bad, "日本"), "7".into()], vec!["a".into(), "1,000".into()]];
        let table = screen.table(&["N", ">C"], rows);
        assert_eq!(console::strip_ansi_codes(&table), "N         C\n日本      7\na     1,000\n");
    }

    #[test]
    fn spans_keep_two_units() {
        assert_eq!([-1, 59, 200, 7500, 273_600].map(span), ["0s", "59s", "3m20s", "2h05m", "3d04h"]);
    }
}
