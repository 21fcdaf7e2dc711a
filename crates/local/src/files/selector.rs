//! Kubernetes' label and field selectors.

use serde_json::Value;
use tiphys_cluster::{Error, Result, Selection};

use crate::text;

#[derive(Debug)]
pub struct Selector {
    labels: Vec<Requirement>,
    fields: Vec<Requirement>,
}

#[derive(Debug)]
struct Requirement {
    key: String,
    /// `None` asks only whether the key is there.
    values: Option<Vec<String>>,
    negated: bool,
}

impl Selector {
    pub fn parse(selection: &Selection) -> Result<Self> {
        Ok(Self { labels: requirements(&selection.labels)?, fields: requirements(&selection.fields)? })
    }

    pub fn matches(&self, object: &Value) -> bool {
        let field = |path: &str| text(path.split('.').fold(object, |value, key| &value[key]));
        self.labels.iter().all(|label| label.holds(object["metadata"]["labels"][&label.key].as_str()))
            && self.fields.iter().all(|requirement| requirement.holds(Some(field(&requirement.key))))
    }
}

impl Requirement {
    fn parse(clause: &str) -> Option<Self> {
        let (key, values, negated) = if let Some((head, set)) = clause.split_once('(') {
            let (key, operator) = head.trim().split_once(char::is_whitespace)?;
            let negated = ["in", "notin"].iter().position(|known| *known == operator.trim())? == 1;
            (key, Some(set.strip_suffix(')')?), negated)
        } else if let Some((key, value)) = clause.split_once("!=") {
            (key, Some(value), true)
        } else if let Some((key, value)) = clause.split_once("==").or_else(|| clause.split_once('=')) {
            (key, Some(value), false)
        } else {
            clause.strip_prefix('!').map_or((clause, None, false), |key| (key, None, true))
        };
        let key = key.trim();
        let valid = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        let values = values.map(|values| values.split(',').map(|value| value.trim().into()).collect());
        valid.then(|| Self { key: key.into(), values, negated })
    }

    fn holds(&self, value: Option<&str>) -> bool {
        let listed =
            |value| self.values.as_ref().is_none_or(|values| values.iter().any(|each| each == value));
        value.is_some_and(listed) != self.negated
    }
}

fn requirements(selector: &str) -> Result<Vec<Requirement>> {
    let mut in_set = false;
    let clauses = selector.split(|c| {
        in_set = c == '(' || in_set && c != ')';
        c == ',' && !in_set
    });
    let invalid = |clause| Error::Rejected(format!("cannot read {clause:?} in the selector {selector:?}"));
    let clauses = clauses.map(str::trim).filter(|clause| !clause.is_empty());
    clauses.map(|clause| Requirement::parse(clause).ok_or_else(|| invalid(clause))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn selectors_mean_what_they_do_in_kubernetes() {
        let object = json!({"metadata": {"name": "n", "labels": {"a": "1", "x.io/b": "2"}}});
        let matches = |labels: &str, fields: &str| {
            let selection = Selection { namespace: None, labels: labels.into(), fields: fields.into() };
            Selector::parse(&selection).map(|selector| selector.matches(&object))
        };
        for labels in ["", "a", "!c", "a=1,x.io/b==2", "c!=1", "a in (0, 1),c notin (1)"] {
            assert_eq!(matches(labels, "metadata.name=n"), Ok(true), "{labels}");
        }
        for labels in ["c", "!a", "a=2", "a!=1", "a notin (0,1)", "a,c in (1)"] {
            assert_eq!(matches(labels, ""), Ok(false), "{labels}");
        }
        assert_eq!(matches("", "metadata.name!=n"), Ok(false));
        assert!(matches("a among (1)", "").is_err() && matches("a b", "").is_err());
    }
}
