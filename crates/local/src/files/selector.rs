//! Which objects a list or a watch is about.

use serde_json::Value;
use tiphys_cluster::{Error, Result, Selection};
use tiphys_model::LabelSelector;

use crate::text;

#[derive(Debug)]
pub struct Selector {
    labels: LabelSelector,
    /// A field selector is written as one for labels is. Its keys are paths, and a missing field is empty.
    fields: LabelSelector,
}

impl Selector {
    pub fn parse(selection: &Selection) -> Result<Self> {
        let parse = |text: &str| {
            LabelSelector::parse(text)
                .ok_or_else(|| Error::Rejected(format!("cannot read the selector {text:?}")))
        };
        Ok(Self { labels: parse(&selection.labels)?, fields: parse(&selection.fields)? })
    }

    pub fn matches(&self, object: &Value) -> bool {
        self.labels.matches(|key| object["metadata"]["labels"][key].as_str())
            && self.fields.matches(|path| Some(text(path.split('.').fold(object, |value, key| &value[key]))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_object_must_meet_both_its_labels_and_its_fields_selector() {
        let object = json!({"metadata": {"name": "n", "labels": {"a": "1"}}});
        let matches = |labels: &str, fields: &str| {
            let selection = Selection { namespace: None, labels: labels.into(), fields: fields.into() };
            Selector::parse(&selection).map(|selector| selector.matches(&object))
        };
        assert_eq!(matches("a=1", "metadata.name=n,spec.nodeName="), Ok(true));
        assert_eq!(matches("a=2", "metadata.name=n"), Ok(false));
        assert_eq!(matches("a=1", "metadata.name!=n"), Ok(false));
        assert!(matches("a b", "").is_err() && matches("", "a b").is_err());
    }
}
