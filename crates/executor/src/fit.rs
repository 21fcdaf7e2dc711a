//! Makes a command of words and variables that were too large for the pod.
//!
//! Linux passes a program no string of 128 KiB, and about 2 MiB in all. What is larger goes to a file.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tiphys_model::exec::{self, Process};

use crate::pod::{self, Pod};

const MAX_STRING_BYTES: usize = (128 << 10) - 1;
const SHELLS: [&str; 6] = ["ash", "bash", "dash", "ksh", "sh", "zsh"];

pub fn command(pod: &Pod, container: &str, given: &[OsString], process: &Process) -> Result<Command> {
    let mut known: HashMap<String, String> = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect();
    let spill = |label: &str, text: &str| {
        let path = pod.dir.join(format!("{container}.{label}"));
        eprintln!("tiphys: {label} is too large to pass to a program, so it is in {}", path.display());
        pod::write(&path, text.as_bytes(), 0o644).map(|()| path.display().to_string())
    };

    let mut variables = Vec::new();
    for (index, (name, value)) in process.env.iter().enumerate() {
        let value = expand(value, &known);
        let fits = name.len() + 1 + value.len() <= MAX_STRING_BYTES;
        variables.push((
            name,
            if fits { value.clone() } else { format!("@{}", spill(&format!("env-{index}"), &value)?) },
        ));
        known.insert(name.clone(), value);
    }

    let mut words = given.to_vec();
    for word in process.args.iter().map(|word| expand(word, &known)) {
        let word = match word.len() {
            ..=MAX_STRING_BYTES => word,
            _ => stand_in(&words, &spill(&format!("arg-{}", words.len()), &word)?),
        };
        words.push(word.into());
    }
    if container == exec::MAIN_CONTAINER && pod.task.script.is_some() {
        words.push(pod.script().into());
    }

    let (program, args) =
        words.split_first().context("the container has no command, and its image gives none")?;
    let mut command = Command::new(program);
    command.args(args).envs(variables);
    for name in known.keys().filter(|name| name.starts_with(exec::SECRET_PREFIX)) {
        command.env_remove(name);
    }
    Ok(command)
}

/// The word that stands for a file's text. Code after `-c` still runs, and all else is Argo's `@FILE`.
fn stand_in(before: &[OsString], path: &str) -> String {
    let program =
        before.first().and_then(|program| Path::new(program).file_name()?.to_str()).unwrap_or_default();
    let flag = before.last().and_then(|flag| flag.to_str()).unwrap_or_default();
    let is_code = flag.starts_with('-') && !flag.starts_with("--") && flag.contains('c');
    if is_code && SHELLS.contains(&program) {
        format!(". '{}'", path.replace('\'', r"'\''"))
    } else if is_code && program.starts_with("python") {
        format!("exec(open({}, encoding='utf-8').read())", serde_json::json!(path))
    } else {
        format!("@{path}")
    }
}

/// Kubernetes' `$(VAR)`, which the kubelet would have applied had the text been in the pod.
fn expand(text: &str, known: &HashMap<String, String>) -> String {
    let mut expanded = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        if let Some((name, tail)) = after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            expanded.push_str(
                known.get(name).map_or(&rest[before.len()..rest.len() - tail.len()], String::as_str),
            );
            rest = tail;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_expand_as_the_kubelet_would() {
        let known = HashMap::from([("A".to_owned(), "1".to_owned())]);
        for (text, expected) in [("$(A)-$(B)", "1-$(B)"), ("$$(A) $$ $A $", "$(A) $ $A $"), ("$(A", "$(A")] {
            assert_eq!(expand(text, &known), expected);
        }
    }
}
