//! `successCondition` and `failureCondition`: label selectors whose keys are gjson paths into an object.

use anyhow::{Context, Result, bail};
use tiphys_model::LabelSelector;

pub struct Requirement {
    pub text: String,
    path: String,
    test: Test,
}

enum Test {
    Exists(bool),
    /// Whether the value must be among these, or must not.
    Among(bool, Vec<String>),
    Compares(std::cmp::Ordering, i64),
}

pub fn parse(condition: &str) -> Result<Vec<Requirement>> {
    LabelSelector::split(condition)
        .map(|part| requirement(part).with_context(|| format!("{part:?}")))
        .collect()
}

fn requirement(text: &str) -> Result<Requirement> {
    let made =
        |path: &str, test| Ok(Requirement { text: text.to_owned(), path: path.trim().to_owned(), test });
    if let Some(path) = text.strip_prefix('!') {
        return made(path, Test::Exists(false));
    }
    let (path, rest) = text.split_at(
        text.find(|letter: char| letter.is_whitespace() || "=!<>".contains(letter)).unwrap_or(text.len()),
    );
    let rest = rest.trim();
    let operators = ["==", "!=", "=", "<", ">", "in", "notin"];
    let Some((operator, operand)) =
        operators.iter().find_map(|each| Some((*each, rest.strip_prefix(each)?.trim())))
    else {
        return if rest.is_empty() {
            made(path, Test::Exists(true))
        } else {
            bail!("expected =, !=, <, >, in or notin")
        };
    };
    let test = match operator {
        _ if path.is_empty() => bail!("expected a path before {operator}"),
        "<" => Test::Compares(std::cmp::Ordering::Less, operand.parse().context("< needs a whole number")?),
        ">" => {
            Test::Compares(std::cmp::Ordering::Greater, operand.parse().context("> needs a whole number")?)
        }
        "in" | "notin" => {
            let values = operand
                .strip_prefix('(')
                .and_then(|rest| rest.strip_suffix(')'))
                .context("expected (a, b)")?;
            Test::Among(operator == "in", values.split(',').map(|value| value.trim().to_owned()).collect())
        }
        // It could never hold, and the step would wait for ever.
        _ if operand.contains(|letter: char| letter.is_whitespace() || "\"'=&|".contains(letter)) => {
            bail!("expected one unquoted value; requirements are joined by commas")
        }
        _ => Test::Among(operator != "!=", vec![operand.to_owned()]),
    };
    made(path, test)
}

impl Requirement {
    pub fn holds(&self, json: &str) -> bool {
        let found = gjson::get(json, &self.path);
        match &self.test {
            Test::Exists(wanted) => found.exists() == *wanted,
            Test::Among(wanted, values) => {
                (found.exists() && values.iter().any(|value| value == found.str())) == *wanted
            }
            Test::Compares(order, bound) => {
                found.str().parse::<i64>().is_ok_and(|value| value.cmp(bound) == *order)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_read_as_label_selectors() {
        let json = r#"{"status": {"phase": "Failed", "done": 3, "conditions": [{"ok": true}]}}"#;
        for (condition, expected) in [
            ("status.phase in (Failed, Error), status.done > 2", true),
            ("status.phase == Succeeded", false),
            ("status.done=3,status.conditions.0.ok == true", true),
            ("status.missing != x, !status.missing, status.phase notin (Running)", true),
            ("status.missing < 1", false),
        ] {
            assert_eq!(
                parse(condition).unwrap().iter().all(|each| each.holds(json)),
                expected,
                "{condition}"
            );
        }
        for bad in ["status.done >= 3", "status.phase is Failed", "a == 1 && b == 2", "== 1"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
