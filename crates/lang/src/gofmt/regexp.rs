//! Go's regular expressions on the `regex` crate. Both descend from RE2 and match in linear time.

use regex::{Regex, RegexBuilder};

use super::excerpt;

const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 1 << 20;

pub(crate) fn compile_regex(pattern: &str) -> Result<Regex, String> {
    let invalid = |reason: &str| format!("invalid regular expression {:?}: {reason}", excerpt(pattern));
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(invalid("it is too long"));
    }
    let mut builder = RegexBuilder::new(&translate(pattern));
    builder.size_limit(MAX_COMPILED_BYTES).dfa_size_limit(MAX_COMPILED_BYTES).nest_limit(50);
    // The crate's message quotes the translated pattern, and ends with the reason.
    builder.build().map_err(|error| {
        invalid(error.to_string().lines().last().unwrap_or("").trim_start_matches("error: "))
    })
}

/// In Go the shorthand classes are ASCII, a brace that repeats nothing is literal, and a class
/// has neither nested classes nor set operators.
fn translate(pattern: &str) -> String {
    let mut out = String::with_capacity(pattern.len());
    let mut chars = pattern.chars();
    let mut in_class = false;
    while let Some(c) = chars.next() {
        let rest = chars.as_str();
        // How many bytes after `c` pass through unchanged.
        let mut verbatim = 0;
        match c {
            '\\' => match chars.next() {
                Some('Q') => {
                    let (literal, after) = chars.as_str().split_once("\\E").unwrap_or((chars.as_str(), ""));
                    out.push_str(&regex::escape(literal));
                    chars = after.chars();
                }
                Some('d') => out.push_str("[0-9]"),
                Some('D') => out.push_str("[^0-9]"),
                Some('s') => out.push_str(r"[\t\n\f\r ]"),
                Some('S') => out.push_str(r"[^\t\n\f\r ]"),
                Some('w') => out.push_str("[0-9A-Za-z_]"),
                Some('W') => out.push_str("[^0-9A-Za-z_]"),
                Some('b') => out.push_str(r"(?-u:\b)"),
                Some(literal @ ('<' | '>')) => out.push(literal),
                Some(escaped) => {
                    out.extend(['\\', escaped]);
                    if "pPx".contains(escaped) && chars.as_str().starts_with('{') {
                        verbatim = chars.as_str().find('}').map_or(0, |end| end + 1);
                    }
                }
                None => out.push('\\'),
            },
            '[' if !in_class => {
                in_class = true;
                out.push(c);
                verbatim =
                    ["^]", "]"].iter().find(|start| rest.starts_with(**start)).map_or(0, |start| start.len());
            }
            '[' if rest.starts_with(':') && rest.contains(":]") => {
                out.push(c);
                verbatim = rest.find(":]").map_or(0, |end| end + 2);
            }
            '[' | '&' | '~' if in_class => out.extend(['\\', c]),
            '{' if !is_repetition(rest) => out.extend(['\\', c]),
            _ => {
                in_class &= c != ']';
                out.push(c);
            }
        }
        let (copied, after) = chars.as_str().split_at(verbatim);
        out.push_str(copied);
        chars = after.chars();
    }
    out
}

fn is_repetition(after_brace: &str) -> bool {
    after_brace.starts_with(|c: char| c.is_ascii_digit())
        && after_brace.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',').starts_with('}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_patterns_as_go_does() {
        for (pattern, text, expected) in [
            (r"^\w{3}$", "a_1", true),
            (r"^\w$", "é", false),
            (r"^[\d.]+$", "1.2", true),
            (r"^{a}$", "{a}", true),
            (r"^[][]+$", "[]", true),
            (r"^[a&&b]$", "&", true),
            (r"^[[:upper:]]\p{Greek}$", "Aλ", true),
            (r"^\Qa.b\E\<$", "a.b<", true),
            (r"\bis\b", "this", false),
        ] {
            assert_eq!(compile_regex(pattern).unwrap().is_match(text), expected, "{pattern}");
        }
    }

    #[test]
    fn names_the_pattern_that_it_refuses() {
        assert_eq!(compile_regex("(a").unwrap_err(), r#"invalid regular expression "(a": unclosed group"#);
        assert!(compile_regex("((a{1000}){1000}){1000}").is_err());
    }
}
