use std::cell::Cell;

use serde_json::{Value as Json, json};
use tiphys_model::Time;

use super::*;
use crate::gofmt::to_json;
use crate::testing::{cases, check_mutations, check_table};
use crate::{Lookup, MapScope, Seed};

const LANGUAGE: &str = include_str!("cases.txt");
const SPRIG: &str = include_str!("sprig/cases.txt");
const PATHS: &str = include_str!("jsonpath_cases.txt");
const DOCUMENT: &str = r#"{"a":[{"n":1,"t":[1,2],"s":"x"},{"n":2,"t":[3]},{"n":3,"t":[],"s":null}],"a-b":{"n":9,"z":"hey"},"k":2}"#;

fn scope() -> MapScope {
    let variables = [
        ("inputs.parameters", json!(r#"[{"name":"n"}]"#)),
        ("inputs.parameters.n", json!("3")),
        ("inputs.parameters.step", json!("flip-coin")),
        ("steps.flip-coin.status", json!("Succeeded")),
        ("steps.flip-coin.outputs.result", json!("heads")),
        ("steps.skipped.outputs.result", Json::Null),
        ("workflow.labels.app.kubernetes.io/name", json!("etl")),
        ("workflow.creationTimestamp", json!("2020-01-02T03:04:05Z")),
        ("cronworkflow.lastScheduledTime", json!("2024-03-09T13:05:07Z")),
        ("workflow.creationTimestamp.Y", json!("2020")),
        ("retries", json!("1")),
        ("steps.flip-coin.outputs.artifacts.f", json!({"name": "f", "s3": {"key": "k/f"}})),
        ("item", json!({"id": 7, "tags": ["x", "y"]})),
    ];
    MapScope { now: Time(1_709_993_107_000), ..variables.into_iter().collect() }
}

fn eval(source: &str) -> Result<Json> {
    Expr::parse(source)?.eval(&scope())
}

fn query(path: &str) -> Result<Json> {
    Expr::parse("jsonpath(document, path)")?
        .eval(&MapScope::from_iter([("document", DOCUMENT), ("path", path)]))
}

#[test]
fn evaluates_as_expr_does() {
    check_table(LANGUAGE, |source| eval(source).map(|value| to_json(&value)));
}

#[test]
fn sprig_answers_as_in_go() {
    check_table(SPRIG, |source| eval(source).map(|value| to_json(&value)));
}

#[test]
fn jsonpath_selects_as_in_argo() {
    check_table(PATHS, |path| query(path).map(|value| to_json(&value)));
}

#[test]
fn flat_names_read_as_nested_maps() {
    for (source, expected) in [
        ("asInt(inputs.parameters.n) + 1", json!(4)),
        ("steps['flip-coin'].outputs.result", json!("heads")),
        ("steps[inputs.parameters.step].status", json!("Succeeded")),
        ("let step = steps['flip-coin']; step.outputs.result", json!("heads")),
        ("workflow.creationTimestamp", json!({"Y": "2020"})),
        (
            "let f = steps['flip-coin'].outputs.artifacts.f; [f.S3.Key, f.S3.Bucket, f.Optional, f.GCS]",
            json!(["k/f", "", false, null]),
        ),
        ("steps['flip-coin'].outputs.artifacts.f", json!({"name": "f", "s3": {"key": "k/f"}})),
        ("keys(inputs.parameters)", json!(["n", "step"])),
        ("'skipped' in steps", json!(true)),
        ("workflow.labels['app.kubernetes.io/name']", json!("etl")),
        ("[item.id % 2, item.tags[1], item.tags[1:]]", json!([1, "y", ["y"]])),
        ("$env['item'].id", json!(7)),
        ("let item = 1; item", json!(1)),
    ] {
        assert_eq!(eval(source), Ok(expected), "{source}");
    }
}

#[test]
fn only_the_last_key_may_be_missing_without_a_question_mark() {
    for source in
        ["steps.skipped.outputs.result", "inputs.parameters.nope", "item.nope", "steps.nope?.outputs.result"]
    {
        assert_eq!(eval(&format!("{source} ?? 'fallback'")), Ok(json!("fallback")), "{source}");
    }
    for name in ["steps.nope.status", "pod", "tasks.a"] {
        assert_eq!(eval(name), Err(ExprError::UnknownVariable(name.to_owned())));
    }
}

#[test]
fn known_variables_never_list_a_namespace_and_a_loop_asks_once() {
    struct Counting(MapScope, Cell<usize>);
    impl Scope for Counting {
        fn get(&self, name: &str) -> Lookup<'_> {
            self.1.set(self.1.get() + 1);
            self.0.get(name)
        }
        fn names(&self, prefix: &str) -> Vec<String> {
            panic!("listed {prefix}")
        }
        fn now(&self) -> Time {
            self.0.now
        }
        fn random_seed(&self) -> Seed {
            self.0.seed
        }
    }
    let scope = Counting(scope(), Cell::new(0));
    assert_eq!(
        eval_bool("all(1..100, steps[inputs.parameters.step].status == 'Succeeded')", &scope),
        Ok(true)
    );
    assert_eq!(scope.1.get(), 2);
}

#[test]
fn variables_are_the_longest_static_names() {
    let source =
        "let x = a.b['c-d']; map(x, #.k + steps[item].status + sprig.trim(e?.f) + a.b['c-d'] + t.Unix())";
    assert_eq!(Expr::parse(source).unwrap().variables(), ["a.b.c-d", "steps", "item", "e.f", "t"]);
}

#[test]
fn time_comes_from_the_scope() {
    assert_eq!(eval("now()"), Ok(json!("2024-03-09T14:05:07Z")));
    assert_eq!(eval("(now() - cronworkflow.lastScheduledTime).Seconds()"), Ok(json!(3600)));
    assert_eq!(eval("sprig.ago(sprig.dateModify('-90s', sprig.now()))"), Ok(json!("1m30s")));
    assert_eq!(eval("sprig.date('2006', '2020-01-02T03:04:05Z')"), Ok(json!("2024")));
    assert_eq!(eval("sprig.durationRound(sprig.dateModify('-49h', now()))"), Ok(json!("2d")));
}

#[test]
fn random_values_follow_from_the_seed() {
    let source = "[sprig.uuidv4(), sprig.randAlphaNum(20), sprig.randNumeric(3), sprig.randBytes(3), string(sprig.randInt(5, 8))]";
    let draw = |secret: u8| {
        eval_text(source, &MapScope { seed: Seed::new([secret]), ..MapScope::default() }).unwrap()
    };
    let shape = r"^\[[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12} [[:alnum:]]{20} \d{3} \S{4} [567]\]$";
    let shape = regex::Regex::new(shape).unwrap();
    let drawn: HashSet<_> =
        (0..50).map(draw).inspect(|text| assert!(shape.is_match(text), "{text}")).collect();
    assert_eq!(drawn.len(), 50);
    assert!(drawn.contains(&draw(0)));
}

#[test]
fn an_item_that_has_keys_is_a_map_of_them() {
    let map = MapScope::from_iter([("item", r#"{"a":1}"#), ("item.a", "1")]);
    assert_eq!(eval_text("toJson(item)", &map).as_deref(), Ok(r#"{"a":"1"}"#));
    assert_eq!(eval_text("item", &MapScope::from_iter([("item", "[1]")])).as_deref(), Ok("[1]"));
}

#[test]
fn what_is_salted_differs_each_time_and_reads_back() {
    let source = "[sprig.bcrypt('pw'), sprig.encryptAES('k', 'é'), sprig.encryptAES('k', 'é'), sprig.shuffle('abcdefghijklé')]";
    let [hash, first, second, shuffled]: [String; 4] = serde_json::from_value(eval(source).unwrap()).unwrap();
    assert!(hash.starts_with("$2a$10$") && bcrypt::verify("pw", &hash).unwrap());
    assert_ne!(first, second);
    assert_eq!(eval(&format!("sprig.decryptAES('k', '{first}')")), Ok(json!("é")));
    assert_ne!(shuffled, "abcdefghijklé");
    assert_eq!(eval(&format!("join(sort(split('{shuffled}', '')))")), Ok(json!("abcdefghijklé")));
}

#[test]
fn an_output_parameter_is_printed_and_not_marshalled() {
    assert_eq!(eval_text("[item.tags, {a: 1.0}]", &scope()).as_deref(), Ok("[[x y] map[a:1]]"));
    assert!(eval_text("steps.skipped.outputs.result", &scope()).is_err());
}

#[test]
fn errors_name_the_place_and_the_cause() {
    for (source, expected) in [
        ("'é' + )", "unexpected `)` at position 7"),
        ("split('a')", "split takes 2 to 3 arguments, not 1"),
        ("false && sprig.genCA('a', 1)", "the function sprig.genCA is not supported"),
        ("sprig.env('HOME')", "there is no function sprig.env"),
        ("false && now().GoString()", "the function .GoString is not supported"),
        ("upper(item)", "upper: expected a string, got a map"),
        (
            "inputs.parameters.n > 1",
            "`>` cannot be used with a string and an int: convert one with asInt, asFloat or string",
        ),
        ("inputs.parameters.n", "expected true or false, got a string"),
    ] {
        assert_eq!(eval_bool(source, &scope()).unwrap_err().to_string(), expected);
    }
}

#[test]
fn long_flat_expressions_and_wide_lists_fit_the_limits() {
    assert_eq!(eval(&format!("{}0", "1 + ".repeat(20_000))), Ok(json!(20_000)));
    assert_eq!(eval("let l = 1..150000; count(l, l[#index] % 2 == 0 && len(l) > 0)"), Ok(json!(75_000)));
}

#[test]
fn runaway_expressions_hit_a_limit() {
    let nested = |open: &str, close: &str| format!("{}1{}", open.repeat(10_000), close.repeat(10_000));
    for (source, limit) in [
        (nested("(", ")"), "nesting"),
        (nested("[", "]"), "nesting"),
        (nested("-", ""), "nesting"),
        (nested("map([1], {", "})"), "nesting"),
        (nested("if true {1} else ", ""), "nesting"),
        (nested("2 ** ", ""), "nesting"),
        (nested("", " | abs()"), "pipes"),
        (" ".repeat(1 << 20), "length"),
        ("reduce(1..1000, [#acc], 1)".to_owned(), "nesting"),
        ("reduce(1..100, [#acc, #acc], 1)".to_owned(), "memory"),
        ("1..9223372036854775807".to_owned(), "memory"),
        ("sprig.until(9223372036854775807)".to_owned(), "memory"),
        ("repeat('ab', 9223372036854775807)".to_owned(), "memory"),
        ("let s = repeat('a', 100000); replace(s, 'a', s)".to_owned(), "memory"),
        ("let l = 1..10000; all(l, all(l, true))".to_owned(), "steps"),
    ] {
        assert_eq!(eval(&source), Err(ExprError::Limit(limit)), "{source:.40}");
    }
}

#[test]
fn the_deepest_expression_allowed_fits_half_a_threads_stack() {
    let deep_value = "toJSON(reduce(1..126, [#acc], 1))";
    let deep_path =
        format!("jsonpath({deep_value}, '${}[?({}@{})]')", "[*]".repeat(62), "[".repeat(60), "]".repeat(60));
    let source =
        format!("{}{deep_path}{}{}", "map([1], ".repeat(58), ")[0]".repeat(58), " | map(#)".repeat(64));
    let thread = std::thread::Builder::new().stack_size(1 << 20).spawn(move || eval(&source));
    assert!(thread.unwrap().join().unwrap().unwrap().is_array());
}

fn functions() -> impl Iterator<Item = (&'static str, &'static function::Function)> {
    let plain = builtins::TABLES.into_iter().flatten().map(|function| ("", function));
    let sprig = sprig::TABLES.into_iter().flatten().map(|function| ("sprig.", function));
    plain.chain(sprig).chain(parser::METHODS.into_iter().flatten().map(|method| (".", method)))
}

#[test]
fn every_function_answers_for_any_arguments() {
    let odd =
        "[nil, 0, -1, 9223372036854775807, -9223372036854775807 - 1, 0 / 0, '', 'é/', [], [[], 'a'], {a: {}},
        date('9999-12-01'), duration('-2562047h'), sprig.semver('1'), sprig.int64(-1)]";
    let scope = scope();
    let odd = [Expr::parse(odd).unwrap().value(&scope, &Budget::default(), 0).unwrap()];
    let odd = function::Args::of(&odd).list(0).unwrap();
    // bcrypt is slow on purpose, and takes nothing but text.
    for (prefix, function) in functions().filter(|(_, it)| !matches!(it.name, "bcrypt" | "htpasswd")) {
        let receiver = usize::from(prefix == ".");
        let mut refused_all = true;
        for count in function.arity.clone().map(|count| count + receiver).take_while(|count| *count <= 3) {
            for choice in 0..odd.len().pow(count as u32) {
                let arguments: Vec<_> =
                    (0..count).map(|at| odd[choice / odd.len().pow(at as u32) % odd.len()].clone()).collect();
                refused_all &= function
                    .call(&mut Context::new(&scope, &Budget::default(), Occurrence::default()), &arguments)
                    .is_err();
            }
        }
        let particular = [
            "fromJSON",
            "mustFromJson",
            "jsonpath",
            "duration",
            "mustDateModify",
            "In",
            "AddDate",
            "ternary",
            "fail",
            "semver",
            "semverCompare",
        ];
        assert!(
            !refused_all || particular.contains(&function.name),
            "{prefix}{} accepted nothing",
            function.name
        );
    }
}

#[test]
fn the_manual_lists_every_function() {
    let manual = include_str!("../../../../docs/expressions.md");
    let words: HashSet<_> = manual.split('`').skip(1).step_by(2).flat_map(str::split_whitespace).collect();
    let names =
        functions().map(|(_, function)| function.name).chain(loops::NAMES.iter().map(|(name, _)| *name));
    let unlisted: Vec<_> = names.filter(|name| !words.contains(name)).collect();
    assert!(unlisted.is_empty(), "{unlisted:?}");
}

#[test]
fn a_damaged_expression_or_path_gets_an_answer() {
    check_mutations(cases(LANGUAGE).chain(cases(SPRIG)).map(|(source, _)| source), |source| {
        eval(source).is_ok()
    });
    check_mutations(cases(PATHS).map(|(path, _)| path), |path| query(path).is_ok());
}
