//! Output parameters of a `resource` step: kubectl's JSONPath templates, and jq.

use anyhow::{Context, Result, anyhow, bail};
use jaq_core::load::{Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Vars, data};
use jaq_json::Val;
use serde_json::Value;
use serde_json_path::JsonPath;

fn print(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Text with `{.path}`, `{"literal"}` and `{range .path}...{end}` in it. A missing key prints nothing.
pub fn json_path(template: &str, object: &Value) -> Result<String> {
    let mut printed = String::new();
    let mut rest = template;
    while let Some((before, action, after)) = next_action(rest)? {
        printed.push_str(before);
        rest = after;
        if let Some(path) = action.strip_prefix("range ") {
            let (body, after) = range_body(rest)?;
            for item in select(path.trim(), object)? {
                printed.push_str(&json_path(body, item)?);
            }
            rest = after;
        } else if action.starts_with('"') {
            printed.push_str(&serde_json::from_str::<String>(action).with_context(|| action.to_owned())?);
        } else {
            printed.push_str(&select(action, object)?.into_iter().map(print).collect::<Vec<_>>().join(" "));
        }
    }
    Ok(printed + rest)
}

fn next_action(text: &str) -> Result<Option<(&str, &str, &str)>> {
    let Some((before, rest)) = text.split_once('{') else { return Ok(None) };
    let mut quoted = false;
    let end = rest.find(|letter| {
        quoted ^= letter == '"';
        letter == '}' && !quoted
    });
    let end = end.context("a { is not closed")?;
    Ok(Some((before, rest[..end].trim(), &rest[end + 1..])))
}

fn range_body(text: &str) -> Result<(&str, &str)> {
    let (mut depth, mut rest) = (0, text);
    while let Some((before, action, after)) = next_action(rest)? {
        match action {
            "end" if depth == 0 => return Ok((&text[..text.len() - rest.len() + before.len()], after)),
            "end" => depth -= 1,
            _ => depth += usize::from(action.starts_with("range ")),
        }
        rest = after;
    }
    bail!("a {{range}} has no {{end}}")
}

/// kubectl lets a name after a dot hold any character, with `\.` for a dot. The standard wants brackets.
fn select<'a>(path: &str, object: &'a Value) -> Result<Vec<&'a Value>> {
    let mut standard = String::from("$");
    let mut letters = path.trim_start_matches(['$', '@']).chars().peekable();
    while let Some(&letter) = letters.peek() {
        if letter == '[' {
            let mut depth = 0;
            for letter in letters.by_ref() {
                standard.push(letter);
                depth += i32::from(letter == '[') - i32::from(letter == ']');
                if depth == 0 {
                    break;
                }
            }
            continue;
        }
        if letters.next_if_eq(&'.').is_some() && letters.next_if_eq(&'.').is_some() {
            standard.push_str("..");
        }
        let mut name = String::new();
        while let Some(letter) = letters.next_if(|letter| !".[".contains(*letter)) {
            name.extend(if letter == '\\' { letters.next() } else { Some(letter) });
        }
        match name.as_str() {
            "" => {}
            "*" => standard.push_str("[*]"),
            _ => standard.push_str(&format!("[{}]", Value::from(name))),
        }
    }
    let parsed = JsonPath::parse(&standard.replace("\\.", ".")).with_context(|| path.to_owned())?;
    Ok(parsed.query(object).all())
}

/// One line for each value, and strings without their quotes.
pub fn jq(filter: &str, object: &Value) -> Result<String> {
    let arena = Arena::default();
    let loader = Loader::new(jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs()));
    let modules = loader
        .load(&arena, File { code: filter, path: () })
        .map_err(|_| anyhow!("{filter:?} is not valid jq"))?;
    let compiler =
        Compiler::default().with_funs(jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs()));
    let compiled = compiler
        .compile(modules)
        .map_err(|_| anyhow!("{filter:?} uses a function or variable that is not defined"))?;

    let input =
        jaq_json::read::parse_single(object.to_string().as_bytes()).map_err(|error| anyhow!("{error}"))?;
    let context = Ctx::<data::JustLut<Val>>::new(&compiled.lut, Vars::new([]));
    let mut lines = Vec::new();
    for value in compiled.id.run((context, input)) {
        let value = value.map_err(|stop| {
            stop.get_err().map_or_else(|_| anyhow!("jq halted"), |error| anyhow!("{error}"))
        })?;
        lines.push(print(&serde_json::from_str(&value.to_string())?));
    }
    Ok(lines.join("\n").trim().to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn paths_and_filters_print_as_kubectl_and_jq_do() {
        let object = json!({"labels": {"a.b/c-d": "x"}, "items": [{"n": "p", "v": 1}, {"n": "q", "v": 2}]});
        for (template, expected) in [
            (r"is {.labels.a\.b/c-d}{.missing}!", "is x!"),
            ("{.items[*].n}", "p q"),
            (r#"{.items[?(@.n=="q")].v}"#, "2"),
            (r#"{range .items[*]}{.n}={.v}{"\n"}{end}."#, "p=1\nq=2\n."),
            ("{.items[0]}", r#"{"n":"p","v":1}"#),
        ] {
            assert_eq!(json_path(template, &object).unwrap(), expected);
        }
        assert!(json_path("{.items", &object).is_err());
        assert_eq!(jq(".items[].n, (.items | map(.v))", &object).unwrap(), "p\nq\n[1,2]");
        assert!(jq(".items[", &object).is_err());
        assert!(jq(".items.n", &object).is_err());
    }
}
