//! Argo's `fields` parameter: which parts of a response to keep.

use std::collections::BTreeMap;

use axum::body::Bytes;
use serde_json::Value;

use crate::Api;

/// Dotted paths, separated by commas. A leading `-` makes them the parts to drop.
#[derive(Clone, Debug, Default)]
pub struct Fields {
    exclude: bool,
    /// `None` keeps everything.
    tree: Option<Tree>,
}

#[derive(Clone, Debug, Default)]
struct Tree {
    /// A path ends here.
    whole: bool,
    members: BTreeMap<String, Tree>,
}

/// Deeper than any field of a Workflow. It bounds the recursion of dropping a `Tree`.
const MAX_DEPTH: usize = 32;

impl Fields {
    pub fn parse(text: &str) -> Self {
        let paths = text.strip_prefix('-').unwrap_or(text);
        let mut tree = None;
        for path in paths.split(',').filter(|path| !path.is_empty()) {
            let root: &mut Tree = tree.get_or_insert_default();
            let names = path.splitn(MAX_DEPTH, '.');
            names.fold(root, |tree, name| tree.members.entry(name.to_owned()).or_default()).whole = true;
        }
        Self { exclude: text.starts_with('-'), tree }
    }

    pub fn keeps_all(&self) -> bool {
        self.tree.is_none()
    }

    /// What is kept of one member. `None` if it is dropped.
    pub fn below(&self, name: &str) -> Option<Self> {
        let Some(tree) = &self.tree else { return Some(Self::default()) };
        match tree.members.get(name) {
            None => self.exclude.then(Self::default),
            Some(member) if member.whole => (!self.exclude).then(Self::default),
            Some(member) => Some(Self { exclude: self.exclude, tree: Some(member.clone()) }),
        }
    }

    pub fn apply(&self, value: &mut Value) {
        if let Some(tree) = &self.tree {
            tree.prune(self.exclude, value);
        }
    }
}

impl Api {
    /// These fields of an object, ready to be sent.
    pub fn render(&self, mut object: Value, fields: &Fields) -> Bytes {
        fields.apply(&mut object);
        self.outbox.json(&object)
    }

    /// The same for one that is JSON already.
    pub fn trim(&self, json: Bytes, fields: &Fields) -> Bytes {
        match (!fields.keeps_all()).then(|| serde_json::from_slice(&json)) {
            Some(Ok(object)) => self.render(object, fields),
            _ => json,
        }
    }
}

impl Tree {
    fn prune(&self, exclude: bool, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.prune(exclude, item)),
            Value::Object(members) => members.retain(|name, member| match self.members.get(name) {
                None => exclude,
                Some(tree) if tree.whole => !exclude,
                Some(tree) => {
                    tree.prune(exclude, member);
                    true
                }
            }),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn filtered(fields: &str) -> Value {
        let mut list = json!({"metadata": {"continue": "2"}, "items": [{"spec": 1, "status": {"phase": "A", "nodes": 2}}]});
        Fields::parse(fields).apply(&mut list);
        list
    }

    #[test]
    fn paths_reach_through_lists() {
        assert_eq!(
            filtered("metadata,items.status.phase"),
            json!({"metadata": {"continue": "2"}, "items": [{"status": {"phase": "A"}}]})
        );
    }

    #[test]
    fn a_leading_minus_drops_every_path() {
        assert_eq!(
            filtered("-metadata,items.status.nodes"),
            json!({"items": [{"spec": 1, "status": {"phase": "A"}}]})
        );
    }

    #[test]
    fn no_path_keeps_everything() {
        assert_eq!(filtered("")["items"][0]["status"]["nodes"], 2);
        assert_eq!(filtered("-"), filtered(""));
    }
}
