//! Manifests go in as text, and values, diagnostics or plans come out.

mod compile;
mod examples;
mod merge;
mod validate;
mod yaml;

use serde_json::{Value, json};
use tiphys_lang::plan::Plan;
use tiphys_model::Source;

fn value(text: &str) -> Value {
    tiphys_lang::yaml::parse_value(text).unwrap_or_else(|problem| panic!("{problem} in\n{text}"))
}

/// A workflow named `wf` with this spec, with all that it needs of `objects` looked up.
fn source(spec: &str, objects: &[&str]) -> Source {
    let objects: Vec<_> = objects.iter().map(|text| value(text)).collect();
    look_up(json!({"metadata": {"name": "wf"}, "spec": value(spec)}), &objects)
}

fn look_up(workflow: Value, objects: &[Value]) -> Source {
    let mut source = Source { workflow, ..Source::default() };
    loop {
        let missing = tiphys_lang::missing(&source);
        if missing.is_empty() {
            return source;
        }
        for wanted in missing {
            let kind = format!("{:?}", wanted.kind);
            let found =
                objects.iter().find(|one| one["kind"] == *kind && one["metadata"]["name"] == *wanted.name);
            source.library.push((wanted, found.cloned()));
        }
    }
}

fn plan(source: &Source) -> Plan {
    tiphys_lang::compile(source).unwrap_or_else(|_| panic!("{:#?}", errors(source)))
}

fn errors(source: &Source) -> Vec<String> {
    tiphys_lang::compile(source).err().iter().flatten().map(ToString::to_string).collect()
}
