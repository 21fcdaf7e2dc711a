//! Shared by the tests of the small languages: tables of cases, and mutations of them.

use std::fmt::Display;
use std::panic::{RefUnwindSafe, catch_unwind};

/// The lines `input ⇒ result` of a table.
pub fn cases(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table.lines().filter(|line| !line.starts_with("//")).map(|line| line.split_once(" ⇒ ").expect(line))
}

/// Reports every case that `run` answers otherwise. Any failure matches the result `error`.
pub fn check_table<E: Display>(table: &str, run: impl Fn(&str) -> Result<String, E>) {
    let wrong: Vec<_> = cases(table)
        .filter_map(|(input, expected)| match run(input) {
            Ok(got) if got == expected => None,
            Err(_) if expected == "error" => None,
            got => Some(format!(
                "{input}\n  want {expected}\n  got  {}",
                got.unwrap_or_else(|error| error.to_string())
            )),
        })
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// Feeds `accepts` damaged copies of the samples. It must answer every time, and both ways.
pub fn check_mutations<'s>(
    samples: impl IntoIterator<Item = &'s str>,
    accepts: impl Fn(&str) -> bool + RefUnwindSafe,
) {
    const SPLICES: &[&str] = &[
        "(",
        ")",
        "[",
        "]",
        "{",
        "}",
        "{{",
        "}}",
        "'",
        "\"",
        "\\",
        ".",
        ",",
        "-",
        "?",
        ":",
        "#",
        "%",
        "/",
        "*",
        " ",
        "\n",
        "0",
        "é",
        "😀",
        "nil",
        "1e308",
        "9223372036854775807",
        "99999999999999999999",
    ];
    let samples: Vec<Vec<char>> = samples.into_iter().map(|sample| sample.chars().collect()).collect();
    let mut state = 0x7197_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    };
    let mut answers = [0, 0];
    for _ in 0..3000 {
        let mut text = samples[below(samples.len())].clone();
        for _ in 0..=below(3) {
            let start = below(text.len() + 1);
            let end = (start + below(3)).min(text.len());
            let splice = match below(3) {
                0 => Vec::new(),
                1 => SPLICES[below(SPLICES.len())].chars().collect(),
                _ => text.iter().skip(below(text.len() + 1)).take(below(12)).copied().collect(),
            };
            text.splice(start..end, splice);
        }
        let text: String = text.into_iter().collect();
        let accepted = catch_unwind(|| accepts(&text)).unwrap_or_else(|_| panic!("no answer for {text:?}"));
        answers[usize::from(accepted)] += 1;
    }
    assert!(!answers.contains(&0), "refused and accepted: {answers:?}");
}
