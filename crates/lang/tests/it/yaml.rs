use serde_json::{Value, json};
use tiphys_lang::Field;
use tiphys_lang::yaml::{self, MAX_DEPTH, MAX_FILE_BYTES};

use crate::value;

fn values(bytes: &[u8]) -> Vec<Value> {
    yaml::parse("f", bytes).unwrap().into_iter().map(|document| document.value).collect()
}

fn problem(bytes: impl AsRef<[u8]>) -> String {
    yaml::parse("f", bytes.as_ref()).unwrap_err().to_string()
}

#[test]
fn scalars_have_the_types_that_kubectl_gives_them() {
    let cases = json!({
        "yes": true, "Y": true, "ON": true, "n": false, "Off": false, "yEs": "yEs", "'yes'": "yes", "~": null,
        "0644": 420, "0o17": 15, "0x1F": 31, "-0b11": -3, "1_000": 1000, "+5": 5, "089": 89, "1.0": 1, "1e3": 1000,
        ".5": 0.5, "1.10": 1.1, "123e4567": "123e4567", "1.2.3": "1.2.3", "12:30": "12:30", "-inf": "-inf",
        "2024-01-02": "2024-01-02", "18446744073709551615": u64::MAX, "-9223372036854775808": i64::MIN,
        "!!str 10": "10", "!!int '10'": 10, "!!binary aGk=": "hi", "0x": "0x", "<<": "<<", "é日本": "é日本",
    });
    for (text, expected) in cases.as_object().unwrap() {
        assert_eq!(&value(&format!("a: {text}"))["a"], expected, "{text}");
    }
}

#[test]
fn keys_become_text_and_the_last_duplicate_wins() {
    assert_eq!(value("{on: a, 010: b, k: 1, k: 2}"), json!({"true": "a", "8": "b", "k": 2}));
}

#[test]
fn a_merge_key_overrides_earlier_keys_and_its_first_map_wins() {
    let merged = value("a: &a {p: 1, q: 1, r: 1}\nb: &b {p: 2, s: 2}\nc: {q: 0, <<: [*a, *b], r: 0}");
    assert_eq!(merged["c"], json!({"p": 1, "q": 1, "r": 0, "s": 2}));
}

#[test]
fn every_way_to_save_a_file_reads_the_same() {
    let text = "# é\nkind: A\nsource: |\n  één\n  二\n---\n---\nkind: B\n";
    let expected = [json!({"kind": "A", "source": "één\n二\n"}), json!({"kind": "B"})];
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let little: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<_> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let json = r#"{"kind": "A", "source": "\u00e9\u00e9n\n二\n"}{"kind": "B"}"#;
    let list = format!("{{\n\t\"kind\": \"List\",\n\t\"items\": {}\n}}", json!(expected));
    for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big, json.as_bytes(), list.as_bytes()] {
        assert_eq!(values(bytes), expected);
    }
    assert_eq!(values(br#"{"a": "\ud83d\ude00\/"}"#), [json!({"a": "😀/"})]);
}

#[test]
fn a_field_is_located_at_its_key_or_else_at_the_nearest_one_around_it() {
    let text = "kind: A\n---\nkind: List\nitems:\n- spec:\n    steps:\n    - a\n    - {é: 1, name: b}\n";
    let documents = yaml::parse("f", text.as_bytes()).unwrap();
    let steps = Field::default().key("spec").key("steps");
    assert_eq!(documents[1].locate(&steps.index(1).key("name")).to_string(), "f:8:14");
    assert_eq!(documents[1].locate(&steps.index(7).key("name")).to_string(), "f:6:5");
}

#[test]
fn a_bad_file_gets_its_place_and_its_cause() {
    let cases: [(&[u8], &str); 14] = [
        (b"```yaml\na: 1\n```\n", "f:1:1: this line is a Markdown fence"),
        (b"a:\xc2\xa01\nb: 2\n", "line 1 has a no-break space"),
        (b"// note\na: 1\n", "line 1 starts with //"),
        (b"a:\n\tb: 1\n", "indented with a tab"),
        (b"a: 1\nb: caf\xe9\n", "f:2:7: the byte 0xE9 is not valid UTF-8"),
        (b"a\0:\0 \x001\0", "UTF-16 without a byte order mark"),
        (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
        (b"\xff\xfea\0:", "ends in half a character"),
        (b"a: 1\n\0b: 2", "f:2:1: the control character U+0000"),
        (b"a: {{item}}", "f:1:5: a key must be text: if this is a {{ }} tag, put it in quotes"),
        (b"a: .inf", "JSON has no number .inf"),
        (b"a: &a [*a]", "inside the value that it names"),
        (b"a: {<<: 1}", "<< needs a map"),
        (b"a: 1\nb: [1\n", "invalid YAML"),
    ];
    for (bytes, expected) in cases {
        assert!(problem(bytes).contains(expected), "{}", problem(bytes));
    }
}

#[test]
fn size_depth_and_aliases_are_limited() {
    assert!(problem(vec![b' '; MAX_FILE_BYTES + 1]).contains("larger than the limit of 32 MiB"));

    let nested = |depth: usize, core: &str| format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(values(nested(MAX_DEPTH, "").as_bytes()).len(), 1);
    let through_alias = format!("a: &a {}\nb: {}", nested(60, ""), nested(60, "*a"));
    for text in [nested(MAX_DEPTH + 1, ""), nested(100_000, ""), "- ".repeat(100_000), through_alias] {
        assert!(problem(&text).contains("nested deeper than the limit"), "{}", problem(&text));
    }

    let mut bomb = format!("a0: &a0 {}\n", "x".repeat(1000));
    for level in 1..30 {
        bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9));
    }
    assert!(problem(bomb).contains("aliases expand to more than the limit"));
    assert_eq!(value(&format!("[&a {{k: v}}, {}]", "*a,".repeat(5000)))[5000], json!({"k": "v"}));
}

#[test]
fn a_plain_value_is_one_document() {
    assert_eq!(yaml::parse_value(""), Ok(Value::Null));
    assert_eq!(yaml::parse_value("---\na: 1\n---\n"), Ok(json!({"a": 1})));
    assert_eq!(
        yaml::parse_value("a: 1\n---\nb: 2").unwrap_err(),
        "line 3: expected one document, found a second"
    );
}

#[test]
fn a_parameter_or_an_item_that_loses_its_text_is_warned_of() {
    let text =
        "{mode: 0644, withItems: [3.10, 3.9, '3.10', {country: NO}, 0.00000001], parameters: [{value: 010}]}";
    let documents = tiphys_lang::yaml::parse("file", text.as_bytes()).unwrap();
    let found: Vec<_> = documents[0].rewritten_values().iter().map(ToString::to_string).collect();
    let expected = [("parameters[0].value", "8"), ("withItems[0]", "3.1"), ("withItems[3].country", "false")];
    assert_eq!(
        found,
        expected.map(|(field, text)| format!("{field}: YAML reads this as {text}: put it in quotes"))
    );
}
