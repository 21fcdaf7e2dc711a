//! What blocked nodes wait for, which the summary tells `tiphys why`.

use std::collections::BTreeMap;

use tiphys_model::{Node, Path, Wait, Waiting};

use super::census::cut;
use super::tree::Tree;

/// A node says what it waits for each time it is stepped.
#[derive(Debug, Default)]
pub struct Waits {
    by_node: BTreeMap<Path, Wait>,
    /// The total, and how many nodes or items each path stands for.
    by_cause: BTreeMap<Wait, (u64, BTreeMap<Path, u32>)>,
}

impl Waits {
    pub fn set(&mut self, path: &Path, wait: Wait, count: u32) {
        self.clear(path);
        self.by_node.insert(path.clone(), wait);
        let (total, paths) = self.by_cause.entry(wait).or_default();
        *total += u64::from(count);
        paths.insert(path.clone(), count);
    }

    pub fn clear(&mut self, path: &Path) {
        if let Some((total, paths)) = self.by_node.remove(path).and_then(|wait| self.by_cause.get_mut(&wait))
        {
            *total -= u64::from(paths.remove(path).unwrap_or(0));
        }
    }

    pub fn paths_under<'a>(&'a self, wait: Wait, top: &'a Path) -> impl Iterator<Item = &'a Path> {
        let paths = self.by_cause.get(&wait).into_iter().flat_map(move |(_, paths)| paths.range(top..));
        paths.map(|(path, _)| path).take_while(|path| path.starts_with(top))
    }

    pub fn summarize(&self, tree: &Tree) -> BTreeMap<Wait, Waiting> {
        let first = |(total, paths): &(u64, BTreeMap<Path, u32>)| {
            let node = tree.get(paths.keys().next()?)?;
            Some(waiting(node, u32::try_from(*total).unwrap_or(u32::MAX)))
        };
        self.by_cause.iter().filter_map(|(wait, cause)| Some((*wait, first(cause)?))).collect()
    }
}

pub fn waiting(node: &Node, count: u32) -> Waiting {
    Waiting { count, path: node.path.clone(), name: cut(&node.name), message: cut(&node.message) }
}
