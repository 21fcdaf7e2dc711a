use std::path::Path;

use serde_json::json;

use super::*;
use crate::testing::check_mutations;
use crate::{MapScope, Seed, when, yaml};

fn scope() -> MapScope {
    MapScope::from_iter([
        ("workflow.name", json!("wf")),
        ("workflow.parameters.wf", json!("nested")),
        ("inputs.parameters.n", json!("3")),
        ("inputs.parameters.tag", json!("<{{workflow.name}}>")),
        ("inputs.parameters.loop", json!("a{{inputs.parameters.loop}}")),
        ("steps.a-b.outputs.result", json!("{{steps.nope.id}} {{=1 +}} {{steps.skipped.outputs.result}}")),
        ("steps.skipped.outputs.result", Value::Null),
        ("item", json!({"id": 7, "name": "a<b"})),
    ])
}

fn strict(text: &str) -> Result<String, TagError> {
    render(text, &scope(), Unresolved::Fail).map(Cow::into_owned)
}

const RENDERED: &[(&str, &str)] = &[
    ("{{workflow.name}}-{{ inputs.parameters.n }}", "wf-3"),
    ("{{item}} {{item.id}} {{item.name}}", r#"{"id":7,"name":"a\u003cb"} 7 a<b"#),
    (r#"{"a":{"b":{{item.id}}}}"#, r#"{"a":{"b":7}}"#),
    ("{{workflow.parameters.{{workflow.name}}}}", "nested"),
    ("{{ .Values.{{workflow.name}} }}", "{{ .Values.wf }}"),
    ("}} {{ {{workflow.name}} {{=", "}} {{ wf {{="),
    ("{{=asInt(inputs.parameters.n) * 2}} {{= item.name }} {{=[1.0, 'a']}}", r#"6 a<b [1,"a"]"#),
    ("{{=steps.skipped.outputs.result ?? 'none'}} {{=inputs.parameters.opt ?? 'none'}}", "none none"),
    ("{{=steps.nope?.outputs.result ?? 'none'}}", "none"),
    ("{{=inputs.parameters[{k: 'n'}.k]}}", "3"),
    ("{{inputs.parameters.tag}} {{=inputs.parameters.tag}}", "<wf> <wf>"),
    ("{{inputs.parameters.loop}}", "aa{{inputs.parameters.loop}}"),
    ("{{steps.a-b.outputs.result}}", "{{steps.nope.id}} {{=1 +}} {{steps.skipped.outputs.result}}"),
];

#[test]
fn substitutes_as_argo_does() {
    for (text, expected) in RENDERED {
        assert_eq!(strict(text).as_deref(), Ok(*expected), "{text}");
    }
}

#[test]
fn text_without_known_tags_is_not_copied() {
    for text in [
        "plain }}",
        "{{ pod.name }} {{}} {{items}} {{ =1}}",
        "{{=retries + 1}} {{= workflow.status == 'Failed' }}",
    ] {
        assert!(
            matches!(render(text, &scope(), Unresolved::Fail), Ok(Cow::Borrowed(same)) if same == text),
            "{text}"
        );
    }
}

#[test]
fn an_unknown_sibling_or_item_is_kept_or_named() {
    for (text, name) in [
        ("{{ steps.nope.id }}", "steps.nope.id"),
        ("{{item.nope}}", "item.nope"),
        ("{{=item.nope == nil}}", "item.nope"),
        ("{{=retries + tasks['a-b'].id}}", "tasks.a-b.id"),
        ("{{=steps.nope.outputs.result ?? 'x'}}", "steps.nope.outputs.result"),
        ("{{=steps[workflow.name].id}}", "steps.wf.id"),
    ] {
        assert_eq!(render(text, &scope(), Unresolved::Keep).as_deref(), Ok(text));
        assert_eq!(strict(text), Err(TagError::Unresolved(name.to_owned())));
    }
}

#[test]
fn each_mode_keeps_or_refuses_what_argo_does() {
    use Unresolved::{Defer, Fail, Keep, Strict};
    const KEPT: &str = "kept";
    const ERROR: &str = "error";
    for (text, expected) in [
        ("{{ .Values.x }}", [KEPT, KEPT, KEPT, ERROR]),
        ("{{steps.nope.id}}", [KEPT, KEPT, ERROR, ERROR]),
        ("{{steps.skipped.outputs.result}}", [ERROR; 4]),
        ("{{=steps.skipped.outputs.result}}", [ERROR, KEPT, ERROR, ERROR]),
        ("{{=asInt(workflow.name)}}", [ERROR, KEPT, ERROR, ERROR]),
        ("{{=asInt(inputs.parameters.nope)}}", [KEPT, KEPT, KEPT, ERROR]),
        ("{{=inputs.parameters.nope == nil}}", [KEPT, "true", "true", ERROR]),
        ("{{=workflow.status == nil}}", [KEPT, KEPT, KEPT, ERROR]),
        ("{{=true ? 1 : retries ?? 0}}", [KEPT, KEPT, KEPT, ERROR]),
        ("{{=true ? 1 : pod.name}}", [KEPT, KEPT, KEPT, ERROR]),
        ("{{=tasks?.a ?? 1}}", [KEPT, KEPT, ERROR, ERROR]),
        ("{{=nope(1)}}", [ERROR, KEPT, KEPT, ERROR]),
        ("{{=upper()}}", [ERROR, KEPT, ERROR, ERROR]),
        ("{{=1 +}}", [ERROR; 4]),
        ("{{=1..9223372036854775807}}", [ERROR; 4]),
    ] {
        let outcomes = [Defer, Keep, Fail, Strict].map(|mode| match render(text, &scope(), mode) {
            Ok(Cow::Borrowed(_)) => KEPT.to_owned(),
            Ok(Cow::Owned(rendered)) => rendered,
            Err(_) => ERROR.to_owned(),
        });
        assert_eq!(outcomes, expected, "{text}");
    }
}

#[test]
fn an_error_names_the_absent_output_or_the_expression() {
    for text in ["{{steps.skipped.outputs.result}}", "{{=steps.skipped.outputs.result}}"] {
        assert_eq!(strict(text), Err(TagError::Absent("steps.skipped.outputs.result".to_owned())));
    }
    assert_eq!(
        strict("{{=asInt(workflow.name)}}").unwrap_err().to_string(),
        "failed to evaluate {{=asInt(workflow.name)}}: asInt: the string is not an integer"
    );
}

#[test]
fn one_pass_leaves_the_tags_of_a_value() {
    let mut value = json!(["{{inputs.parameters.tag}}", "{{steps.{{nope}}.id}}"]);
    render_json_once(&mut value, &scope(), Unresolved::Fail).unwrap();
    assert_eq!(value, json!(["<{{workflow.name}}>", "{{steps.{{nope}}.id}}"]));
}

#[test]
fn outside_a_loop_an_item_is_someone_elses_tag() {
    let text = "{{ item }} {{item.name}}";
    assert_eq!(render(text, &MapScope::default(), Unresolved::Fail).as_deref(), Ok(text));
}

#[test]
fn renders_the_strings_and_keys_of_json() {
    let mut value = json!({"{{workflow.name}}": ["{{item.id}}", 1, {"q": "{{=toJson('\"')}}"}]});
    render_json(&mut value, &scope(), Unresolved::Fail).unwrap();
    assert_eq!(value, json!({"wf": ["7", 1, {"q": r#""\"""#}]}));
}

#[test]
fn each_random_tag_draws_its_own_value_and_draws_it_again() {
    let draw = || {
        let mut value = json!(["{{=sprig.uuidv4()}}", "{{=sprig.uuidv4()}}"]);
        render_json(&mut value, &scope(), Unresolved::Fail).map(|()| value).unwrap()
    };
    assert_ne!(draw()[0], draw()[1]);
    assert_eq!(draw(), draw());
}

#[test]
fn random_values_differ_by_secret_and_by_place() {
    let draw = |secret: &str, place: &str| {
        let scope = MapScope { seed: Seed::new(secret), ..MapScope::default() };
        render("{{=sprig.uuidv4()}}", &scope.at(place), Unresolved::Fail).unwrap().into_owned()
    };
    let drawn = [draw("a", "b"), draw("a", "c"), draw("c", "b"), draw("ab", "")];
    assert_eq!(std::collections::BTreeSet::from_iter(&drawn).len(), 4);
    // A run that resumes on a newer build must draw the same.
    assert_eq!(drawn[0], "261213a8-a18a-4a85-9b47-df5c61e8141f");
}

#[test]
fn rendered_text_is_bounded() {
    let scope = MapScope::from_iter([("a", "{{b}}".repeat(100)), ("b", "b".repeat(1000))]);
    let mut renderer = Renderer { room: 500_000, ..Renderer::new(&scope, Unresolved::Keep) };
    assert_eq!(renderer.text("{{a}}").map(|text| text.len()), Ok(100_000));
    assert_eq!(renderer.text(&"{{a}}".repeat(5)), Err(TagError::TooLarge));
}

#[test]
fn the_expressions_of_one_text_share_a_budget_that_values_cannot_drain() {
    let costly = "{{=let s = repeat('a', 1000000); all(1..100, s == s)}}";
    let scope = MapScope::from_iter([("output", costly.repeat(10))]);
    let error = render(&costly.repeat(10), &scope, Unresolved::Fail).unwrap_err();
    assert!(matches!(error, TagError::Expression { cause: ExprError::Limit("memory"), .. }), "{error}");

    let text = ["{{output}} ", costly].concat();
    assert!(render(&text, &scope, Unresolved::Fail).unwrap().ends_with("}} true"));
}

#[test]
fn references_lists_what_the_tags_read() {
    let found = references("{{ a.b }} {{c.{{d}}}} {{=e['f-g'] + h[i]}} {{}} x }} {{j").unwrap();
    let found: Vec<_> =
        found.iter().map(|reference| (reference.name.as_str(), reference.expression)).collect();
    assert_eq!(found, [("a.b", false), ("d", false), ("e.f-g", true), ("h", true), ("i", true)]);
    assert!(references("{{=1 +}}").is_err());
    assert!(references("{{=sprig.env('HOME')}}").unwrap_err().to_string().contains("no function sprig.env"));
}

#[test]
fn a_sole_tag_is_the_whole_text() {
    assert_eq!(sole_tag("{{ steps.a.outputs.result }}"), Some("steps.a.outputs.result"));
    for text in ["a", " {{a}}", "{{a}}{{b}}", "{{=a}}", "{{a.{{b}}}}", "{{ }}"] {
        assert_eq!(sole_tag(text), None, "{text}");
    }
}

#[test]
fn damaged_text_gets_an_answer() {
    check_mutations(RENDERED.iter().map(|(text, _)| *text), |text| {
        references(text).is_ok() & strict(text).is_ok()
    });
}

#[test]
fn every_tag_expression_and_condition_in_argos_examples_parses() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/argo/examples");
    if !examples.is_dir() {
        assert!(std::env::var_os("CI").is_none(), "{} is missing", examples.display());
        return eprintln!("skipped: {} is missing", examples.display());
    }
    let mut paths = vec![examples];
    let mut checked = 0;
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "yaml") {
            for document in yaml::parse(&path.to_string_lossy(), &std::fs::read(&path).unwrap()).unwrap() {
                checked += check_example(&path, "", &document.value);
            }
        }
    }
    assert!(checked > 60, "only {checked} expressions and conditions were found");
}

/// Counts the expressions and conditions under `value`.
fn check_example(path: &Path, key: &str, value: &Value) -> usize {
    let text = match value {
        Value::Array(items) => return items.iter().map(|item| check_example(path, key, item)).sum(),
        Value::Object(fields) => {
            return fields.iter().map(|(key, value)| check_example(path, key, value)).sum();
        }
        Value::String(text) => text,
        _ => return 0,
    };
    let place = format!("{}: {key}: {text}", path.display());
    references(text).expect(&place);
    let substituted = || regex::Regex::new(r"(?s)\{\{.*?\}\}").unwrap().replace_all(text, "x");
    match key {
        "when" => assert!(
            !matches!(when::evaluate(&substituted()), Err(when::WhenError::Invalid { .. })),
            "{place}"
        ),
        "expression" | "fromExpression" => _ = Expr::parse(&substituted()).expect(&place),
        _ => return text.matches("{{=").count(),
    }
    1
}
