//! Reads `fields.txt`, whose first lines give its notation.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::refused::{NO_EFFECT, REFUSED};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Type {
    Text,
    Value,
    Mixed,
    Quantity,
    Int,
    Number,
    Bool,
    Opaque,
    /// A record of `kubernetes.txt`.
    Kubernetes(&'static str),
    Any,
    List(Box<Type>),
    Map(Box<Type>),
    Record(&'static str),
}

#[derive(Debug)]
pub(super) struct Member {
    pub expected: Type,
    /// The feature that it turns on, if Tiphys lacks it.
    pub refused: Option<&'static str>,
    /// Why it changes nothing, if it does not.
    pub no_effect: Option<&'static str>,
}

pub(super) type Record = BTreeMap<&'static str, Member>;

pub(super) static RECORDS: LazyLock<BTreeMap<&'static str, Record>> = LazyLock::new(|| {
    let written = words(include_str!("fields.txt"));
    written.keys().map(|name| (*name, members(name, &written))).collect()
});

/// The words that follow the name of each record.
pub(super) fn words(table: &'static str) -> BTreeMap<&'static str, Vec<&'static str>> {
    let mut written: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    let mut current = "";
    for line in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let mut words = line.split_whitespace();
        if !line.starts_with(' ') {
            current = words.next().unwrap_or_default();
        }
        written.entry(current).or_default().extend(words);
    }
    written
}

fn members(record: &str, written: &BTreeMap<&str, Vec<&'static str>>) -> Record {
    let mut all = Record::new();
    for word in &written[record] {
        if let Some(base) = word.strip_prefix('+') {
            all.extend(members(base, written));
        } else {
            let (name, expected) = word.split_once(':').unwrap_or((word, "text"));
            let [refused, no_effect] = [REFUSED, NO_EFFECT]
                .map(|rows| rows.iter().find(|row| (row.0, row.1) == (record, name)).map(|row| row.2));
            all.insert(name, Member { expected: parse(expected), refused, no_effect });
        }
    }
    all
}

fn parse(word: &'static str) -> Type {
    let inner = || Box::new(parse(&word[1..word.len() - 1]));
    match word {
        "text" => Type::Text,
        "value" => Type::Value,
        "mixed" => Type::Mixed,
        "quantity" => Type::Quantity,
        "int" => Type::Int,
        "number" => Type::Number,
        "bool" => Type::Bool,
        "map" => Type::Opaque,
        "any" => Type::Any,
        _ if word.starts_with('~') => Type::Kubernetes(&word[1..]),
        _ if word.starts_with('[') => Type::List(inner()),
        _ if word.starts_with('{') => Type::Map(inner()),
        _ => Type::Record(word),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::kubernetes;

    #[test]
    fn every_record_that_is_named_exists() {
        for (field, member) in RECORDS.values().flatten() {
            let mut expected = &member.expected;
            while let Type::List(inner) | Type::Map(inner) = expected {
                expected = inner;
            }
            match expected {
                Type::Record(name) => assert!(RECORDS.contains_key(name), "{field}:{name}"),
                Type::Kubernetes(name) => assert!(kubernetes::RECORDS.contains_key(name), "{field}:~{name}"),
                _ => {}
            }
        }
        for name in kubernetes::RECORDS.values().flat_map(BTreeMap::values).flatten() {
            assert!(kubernetes::RECORDS.contains_key(name), "{name}");
        }
    }

    #[test]
    fn every_refusal_names_a_field() {
        for (record, field, feature) in REFUSED {
            assert_eq!(RECORDS[record][field].refused, Some(*feature));
        }
        for (record, field, reason) in NO_EFFECT {
            assert_eq!(RECORDS[record][field].no_effect, Some(*reason));
        }
    }
}
