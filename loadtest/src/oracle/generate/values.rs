//! Awkward values, and texts whose tags and expressions give them.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

/// What a text must look like for the field that takes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// From 0 to 2.
    Number,
    /// Fit for a label, a name or a bare word in `when`.
    Word,
    /// A JSON object with a word `w`, a number `n`, anything in `a`, and an object `m`.
    Map,
    /// A JSON list of at most two values.
    List,
    /// A JSON list of at most two maps.
    Rows,
    Text,
}

#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    pub kind: Kind,
    /// Its producer may be skipped or omitted, and gives no default.
    pub may_be_absent: bool,
}

const WORDS: [&str; 4] = ["a", "beta", "x1", "v2"];

const TEXTS: [&str; 26] = [
    "",
    "plain",
    "two words",
    " padded ",
    "3.10",
    "1e3",
    "0.30000000000000004",
    "007",
    "12345678901234567890",
    "<a> & <b>",
    "say \"hi\"",
    "it's",
    "back\\slash\\n",
    "{x}",
    "a}}b",
    "{{other}}",
    "{{ .Values.x }}",
    "héllo ✓ 日本 😀",
    "one\ntwo",
    "tab\there",
    "$(HOME) $$ %d",
    "null",
    "true",
    "(a:b, c)",
    "\"quoted\"",
    "a\u{2028}b\u{a0}c",
];

/// As JSON.
const ELEMENTS: [&str; 22] = [
    "1",
    "-7",
    "3.10",
    "1.0",
    "1e3",
    "1e21",
    "0.000001234",
    "0.9762551055929201",
    "9007199254740993",
    "12345678901234567890",
    "true",
    "\"plain\"",
    "\"\"",
    "\"3.10\"",
    "\"<a> & b\"",
    r#""say \"hi\" \\""#,
    r#""é\u00e9 😀""#,
    r#""one\ntwo (x)""#,
    r#""{\"k\": 1}""#,
    "[2, 1.50, \"<\"]",
    "[]",
    r#"{"z": 1.10, "b": {"y": "&", "x": null}}"#,
];

/// Expressions by what they give and what `X` is. `Y` is any text.
const EXPRESSIONS: [(Kind, Kind, &str); 58] = [
    (Kind::Number, Kind::Number, "(asInt(X) + 1) % 3"),
    (Kind::Number, Kind::Number, "sprig.min(sprig.int(X), 1)"),
    (Kind::Number, Kind::Text, "len(X) % 3"),
    (Kind::Number, Kind::Map, "jsonpath(X, '$.n')"),
    (Kind::Number, Kind::List, "len(fromJSON(X))"),
    (Kind::Word, Kind::Word, "X"),
    (Kind::Word, Kind::Word, "'w' + X"),
    (Kind::Word, Kind::Word, "X == 'a' ? 'same' : \"other\""),
    (Kind::Word, Kind::Number, "asInt(X) > 0 && asInt(X) < 2 ? 'one' : 'more'"),
    (Kind::Word, Kind::Text, "'h' + sprig.trunc(6, sprig.sha1sum(X))"),
    (Kind::Word, Kind::Map, "jsonpath(X, '$.w')"),
    (Kind::Word, Kind::Map, "fromJSON(X).w"),
    (Kind::Map, Kind::Map, "toJson(fromJSON(X))"),
    (Kind::Map, Kind::Map, "sprig.fromJson(X)"),
    (Kind::Map, Kind::Text, "toJson({w: 'a', n: 1, a: X, m: {k: Y} })"),
    (Kind::List, Kind::Text, "toJson([X, Y])"),
    (Kind::List, Kind::Text, "[X]"),
    (Kind::List, Kind::List, "fromJSON(X)"),
    (Kind::List, Kind::List, "toJSON(reverse(fromJSON(X)))"),
    (Kind::List, Kind::Number, "sprig.until(asInt(X))"),
    (Kind::List, Kind::Rows, "map(fromJSON(X), .a)"),
    (Kind::List, Kind::Rows, "jsonpath(X, '$[*].w')"),
    (Kind::Rows, Kind::Map, "[fromJSON(X)]"),
    (Kind::Rows, Kind::Rows, "toJson(filter(fromJSON(X), .n > 0))"),
    (Kind::Text, Kind::Text, "X"),
    (Kind::Text, Kind::Text, "X + '-' + Y"),
    (Kind::Text, Kind::Text, "'<' + X + \">&\""),
    (Kind::Text, Kind::Text, "X == Y"),
    (Kind::Text, Kind::Text, "upper(X)"),
    (Kind::Text, Kind::Text, "trim(X)"),
    (Kind::Text, Kind::Text, "len(X)"),
    (Kind::Text, Kind::Text, "toJson(X)"),
    (Kind::Text, Kind::Text, "toBase64(X)"),
    (Kind::Text, Kind::Text, "split(X, ' ')"),
    (Kind::Text, Kind::Text, "{k: X, 'a b': [Y, 1.50] }"),
    (Kind::Text, Kind::Text, "X contains '\"' ? 'a\\nb' : Y"),
    (Kind::Text, Kind::Text, "let v = X; v + v"),
    (Kind::Text, Kind::Text, "sprig.quote(X)"),
    (Kind::Text, Kind::Text, "sprig.default('none', X)"),
    (Kind::Text, Kind::Text, "sprig.replace(' ', '_', X)"),
    (Kind::Text, Kind::Text, "sprig.regexReplaceAll('[^a-z]+', X, '.')"),
    (Kind::Text, Kind::Text, "sprig.indent(2, X)"),
    (Kind::Text, Kind::Text, "sprig.toRawJson([X])"),
    (Kind::Text, Kind::Number, "asFloat(X) / 3"),
    (Kind::Text, Kind::Number, "asFloat(X) * 1e21"),
    (Kind::Text, Kind::Number, "asInt(X) + 9007199254740993"),
    (Kind::Text, Kind::Number, "string(asFloat(X) * 1000000)"),
    (Kind::Text, Kind::Number, "asInt(X) / 10000000"),
    (Kind::Text, Kind::Map, "jsonpath(X, '$.a')"),
    (Kind::Text, Kind::Map, "jsonpath(X, '$.m')"),
    (Kind::Text, Kind::Map, "fromJSON(X).a"),
    (Kind::Text, Kind::Map, "string(fromJSON(X).a)"),
    (Kind::Text, Kind::Map, "toJSON(fromJSON(X).m)"),
    (Kind::Text, Kind::Map, "sprig.toString(sprig.fromJson(X).a)"),
    (Kind::Text, Kind::Map, "fromJSON(X)?.missing ?? Y"),
    (Kind::Text, Kind::List, "map(fromJSON(X), string(#))"),
    (Kind::Text, Kind::List, "sprig.join(',', fromJSON(X))"),
    (Kind::Text, Kind::List, "sprig.toPrettyJson(sprig.fromJson(X))"),
];

impl Kind {
    /// Whether a text of this kind will do where `wanted` is asked for.
    fn is(self, wanted: Self) -> bool {
        self == wanted
            || matches!(
                (self, wanted),
                (_, Self::Text) | (Self::Number, Self::Word) | (Self::Rows, Self::List)
            )
    }
}

impl Variable {
    pub fn new(name: impl Into<String>, kind: Kind) -> Self {
        Self { name: name.into(), kind, may_be_absent: false }
    }

    pub fn tag(&self) -> String {
        format!("{{{{{}}}}}", self.name)
    }

    /// As an expression reads its text. There, a name that begins other names is a map of those.
    pub fn path(&self) -> String {
        let is_map = self.name.ends_with("parameters") || (self.name == "item" && self.kind == Kind::Map);
        if is_map { format!("toJson({})", self.bare_path()) } else { self.bare_path() }
    }

    fn bare_path(&self) -> String {
        let part = |part: &str| if part.contains('-') { format!("['{part}']") } else { format!(".{part}") };
        self.name.split('.').map(part).collect::<String>().split_off(1)
    }
}

/// The source of every choice. Its algorithm is named, so that a seed means the same on any machine.
pub struct Dice(Xoshiro256PlusPlus);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.random_range(0..bound)
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn maybe<T>(&mut self, chance: usize, value: T) -> Option<T> {
        self.percent(chance).then_some(value)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn kind(&mut self) -> Kind {
        use Kind::*;
        self.pick(&[Number, Word, Word, Map, List, Rows, Text, Text, Text])
    }

    pub fn literal(&mut self, kind: Kind) -> String {
        match kind {
            Kind::Number => self.below(3).to_string(),
            Kind::Word => self.pick(&WORDS).into(),
            Kind::Map => {
                let (w, n) = (self.pick(&WORDS), self.below(3));
                let (a, z) = (self.pick(&ELEMENTS), self.pick(&ELEMENTS));
                format!(r#"{{"w": "{w}", "n": {n}, "m": {{"z": {z}, "k": "v"}}, "a": {a}}}"#)
            }
            Kind::List | Kind::Rows => {
                let length = self.pick(&[0, 1, 1, 1, 2, 2, 2, 2]);
                let element = |_| match kind {
                    Kind::Rows => self.literal(Kind::Map),
                    _ => self.pick(&ELEMENTS).into(),
                };
                format!("[{}]", (0..length).map(element).collect::<Vec<_>>().join(", "))
            }
            Kind::Text if self.percent(15) => self.pick(&ELEMENTS).into(),
            Kind::Text => self.pick(&TEXTS).into(),
        }
    }

    /// An item of `withItems`. Its numbers are those that the API server stores as they are.
    pub fn item(&mut self, kind: Kind, scope: &[Variable]) -> Value {
        match kind {
            Kind::Map => json!({
                "w": self.text(Kind::Word, scope),
                "n": self.below(3),
                "a": self.item(Kind::Text, scope),
                "m": {"z": self.item(Kind::Text, &[]), "k": "v"},
            }),
            Kind::Text if self.percent(40) => self.pick(&[
                json!(7),
                json!(-0.25),
                json!(1234567.5),
                json!(9_007_199_254_740_993_u64),
                json!(false),
                json!(["b", 1.5, "<"]),
            ]),
            _ if self.percent(30) => self.text(kind, scope).into(),
            _ => self.literal(kind).into(),
        }
    }

    /// One that is sure to have a value. Those that came into scope last are the likeliest.
    pub fn variable(&mut self, kind: Kind, scope: &[Variable]) -> Option<Variable> {
        let fit: Vec<_> = scope.iter().filter(|it| it.kind.is(kind) && !it.may_be_absent).collect();
        let index = (!fit.is_empty()).then(|| self.below(fit.len()).max(self.below(fit.len())))?;
        Some(fit[index].clone())
    }

    pub fn absent(&mut self, kind: Kind, scope: &[Variable]) -> Option<Variable> {
        let fit: Vec<_> = scope.iter().filter(|it| it.kind.is(kind) && it.may_be_absent).collect();
        (!fit.is_empty()).then(|| self.pick(&fit).clone())
    }

    /// The source of an expression that gives this kind.
    pub fn expression(&mut self, kind: Kind, scope: &[Variable]) -> Option<String> {
        if matches!(kind, Kind::Word | Kind::Text)
            && self.percent(40)
            && let Some(absent) = self.absent(kind, scope)
        {
            return Some(format!("{} ?? 'none'", absent.bare_path()));
        }
        let fit: Vec<_> = EXPRESSIONS.iter().filter(|(gives, ..)| gives.is(kind)).collect();
        (0..4).find_map(|_| {
            let (_, takes, source) = self.pick(&fit);
            let (x, y) = (self.variable(*takes, scope)?, self.variable(Kind::Text, scope)?);
            if *takes != Kind::Text && x.path() != x.bare_path() {
                return None;
            }
            Some(source.replace('X', &x.path()).replace('Y', &y.path()))
        })
    }

    /// A text that is of this kind once its tags are replaced.
    pub fn text(&mut self, kind: Kind, scope: &[Variable]) -> String {
        let tagged = match self.below(100) {
            0..40 => self.variable(kind, scope).map(|it| it.tag()),
            40..44 => self.variable(kind, scope).map(|it| format!("{{{{ {} }}}}", it.name)),
            44..72 => self.expression(kind, scope).map(|source| format!("{{{{= {source} }}}}")),
            72..84 if kind == Kind::Text => {
                Some(format!("{}|{}", self.text(kind, scope), self.text(kind, scope)))
            }
            72..78 if kind == Kind::List => Some(format!("[\"{}\"]", self.text(Kind::Word, scope))),
            _ => None,
        };
        tagged.unwrap_or_else(|| self.literal(kind))
    }

    /// A `when`, which may be true or false.
    pub fn condition(&mut self, scope: &[Variable]) -> String {
        let (word, number) = (self.text(Kind::Word, scope), self.text(Kind::Number, scope));
        match self.below(6) {
            0 => format!("{word} == a"),
            1 => format!("'{word}' != 'beta'"),
            2 => format!("{number} > 0"),
            3 => format!("{number} == 1.0 || \"{word}\" =~ '^[ax]'"),
            4 => format!("{{{{= {} }}}}", self.test(scope)),
            _ => "false".into(),
        }
    }

    /// An expression that may be true or false.
    pub fn test(&mut self, scope: &[Variable]) -> String {
        match self.variable(Kind::Text, scope) {
            Some(variable) if self.percent(50) => format!("len({}) % 2 == 0", variable.path()),
            Some(variable) => format!("{} != 'a'", variable.path()),
            None => "true".into(),
        }
    }
}
