//! Kubernetes' label selectors, in the text of a query and in the JSON of a manifest.

use serde_json::Value;

use crate::json::list;

/// Selects what meets all its terms, and so everything if it has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelSelector {
    pub terms: Vec<LabelTerm>,
}

/// The label is there, with one of the values. Or, negated, it is not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelTerm {
    pub key: String,
    /// `None` for any value.
    pub values: Option<Vec<String>>,
    pub negated: bool,
}

impl LabelSelector {
    /// Reads `a,!b,c=1,d!=2,e in (3,4),f notin (5)`. `None` if it is malformed.
    pub fn parse(text: &str) -> Option<Self> {
        Some(Self { terms: Self::split(text).map(LabelTerm::parse).collect::<Option<_>>()? })
    }

    /// The text of each term. A comma inside a set ends none.
    pub fn split(text: &str) -> impl Iterator<Item = &str> {
        let mut in_set = false;
        let terms = text.split(move |c| {
            in_set = c == '(' || in_set && c != ')';
            c == ',' && !in_set
        });
        terms.map(str::trim).filter(|term| !term.is_empty())
    }

    /// Reads `matchLabels` and `matchExpressions`. An unknown operator selects nothing.
    pub fn from_json(selector: &Value) -> Self {
        let texts =
            |values: &[Value]| Some(values.iter().filter_map(Value::as_str).map(Into::into).collect());
        let equalities = selector["matchLabels"].as_object().into_iter().flatten().map(|(key, value)| {
            LabelTerm { key: key.clone(), values: texts(std::slice::from_ref(value)), negated: false }
        });
        let expressions = list(&selector["matchExpressions"]).iter().map(|expression| {
            let (values, negated) = match expression["operator"].as_str() {
                Some("In") => (texts(list(&expression["values"])), false),
                Some("NotIn") => (texts(list(&expression["values"])), true),
                Some("Exists") => (None, false),
                Some("DoesNotExist") => (None, true),
                _ => (Some(Vec::new()), false),
            };
            LabelTerm { key: expression["key"].as_str().unwrap_or_default().into(), values, negated }
        });
        Self { terms: equalities.chain(expressions).collect() }
    }

    /// `label` gives an object's value for a key.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.terms.iter().all(|LabelTerm { key, values, negated }| {
            let is_listed = |value| values.as_ref().is_none_or(|values| values.iter().any(|it| it == value));
            label(key).is_some_and(is_listed) != *negated
        })
    }
}

impl LabelTerm {
    fn parse(term: &str) -> Option<Self> {
        let is_part = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
        let (absent, term) = term.strip_prefix('!').map_or((false, term), |rest| (true, rest.trim_start()));
        let (key, rest) = term.split_at(term.find(|c| !is_part(c)).unwrap_or(term.len()));
        let rest = rest.trim_start();
        let set = |word: &str| rest.strip_prefix(word)?.trim_start().strip_prefix('(')?.strip_suffix(')');
        let (negated, values) = if rest.is_empty() {
            (absent, None)
        } else if absent {
            return None;
        } else if let Some(values) = rest.strip_prefix("!=").or_else(|| set("notin")) {
            (true, Some(values))
        } else {
            (false, Some(rest.strip_prefix("==").or_else(|| rest.strip_prefix('=')).or_else(|| set("in"))?))
        };
        let values: Option<Vec<String>> =
            values.map(|list| list.split(',').map(|value| value.trim().into()).collect());
        let is_valid = !key.is_empty() && values.iter().flatten().all(|value| value.chars().all(is_part));
        is_valid.then(|| Self { key: key.into(), values, negated })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn selects(selector: &LabelSelector) -> bool {
        let labels = json!({"a": "1", "x.io/b": "2", "empty": ""});
        selector.matches(|key| labels[key].as_str())
    }

    #[test]
    fn a_selectors_text_means_what_it_does_in_kubernetes() {
        for text in ["", "a", "! c", "a=1, x.io/b == 2", "c!=1", "empty=", "a!=", "a in (0, 1),c notin (1)"] {
            assert!(selects(&LabelSelector::parse(text).unwrap()), "{text}");
        }
        for text in ["c", "!a", "a=2", "a!=1", "c=", "a notin (0,1)", "a,c in (1)"] {
            assert!(!selects(&LabelSelector::parse(text).unwrap()), "{text}");
        }
        for text in ["=a", "!a=b", "a in 1", "a in (1", "a=b c", "a='", "a among (1)", "a b"] {
            assert_eq!(LabelSelector::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_selectors_json_means_what_its_text_does() {
        let term =
            |key, operator, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        let selector = json!({"matchLabels": {"a": "1"}, "matchExpressions": [
            term("b", "In", &["2", "3"]),
            term("c", "NotIn", &["4"]),
            term("d", "Exists", &[]),
            term("e", "DoesNotExist", &[]),
        ]});
        assert_eq!(
            Some(LabelSelector::from_json(&selector)),
            LabelSelector::parse("a=1,b in (2,3),c notin (4),d,!e")
        );
        assert!(selects(&LabelSelector::from_json(&Value::Null)));
        for (operator, expected) in [("In", false), ("NotIn", true), ("Near", false)] {
            let selector = json!({"matchExpressions": [term("a", operator, &[])]});
            assert_eq!(selects(&LabelSelector::from_json(&selector)), expected, "{operator}");
        }
    }
}
