//! The order that dependencies put on tasks or containers. Chains can be long, so nothing recurses.

use std::collections::{BTreeMap, HashSet};

use super::checker::Checker;
use crate::field::At;

/// How many names of a cycle are shown.
const MAX_SHOWN: usize = 12;

pub(super) struct Dependencies {
    needs: Vec<Vec<usize>>,
    /// Each after all that it needs. Those on or after a cycle are left out.
    sorted: Vec<usize>,
}

impl Dependencies {
    pub fn new(needs: Vec<Vec<usize>>) -> Self {
        let mut needed_by = vec![Vec::new(); needs.len()];
        for (node, needs) in needs.iter().enumerate() {
            needs.iter().for_each(|need| needed_by[*need].push(node));
        }
        let mut waiting: Vec<_> = needs.iter().map(Vec::len).collect();
        let mut sorted: Vec<_> = (0..needs.len()).filter(|node| waiting[*node] == 0).collect();
        let mut next = 0;
        while let Some(&done) = sorted.get(next) {
            for &node in &needed_by[done] {
                waiting[node] -= 1;
                if waiting[node] == 0 {
                    sorted.push(node);
                }
            }
            next += 1;
        }
        Self { needs, sorted }
    }

    pub fn is_acyclic(&self) -> bool {
        self.sorted.len() == self.needs.len()
    }

    /// Cycles that share no node. Each node in one needs the next.
    fn cycles(&self) -> Vec<Vec<usize>> {
        let mut stuck = vec![true; self.needs.len()];
        self.sorted.iter().for_each(|node| stuck[*node] = false);
        let mut seen = vec![false; self.needs.len()];
        let mut cycles = Vec::new();
        for start in (0..self.needs.len()).filter(|node| stuck[*node]) {
            let mut path = Vec::new();
            let mut node = start;
            while !std::mem::replace(&mut seen[node], true) {
                path.push(node);
                node = self.needs[node].iter().copied().find(|need| stuck[*need]).unwrap_or(node);
            }
            cycles.extend(path.iter().position(|on| *on == node).map(|first| path.split_off(first)));
        }
        cycles
    }

    /// Those of the pairs `(node, other)` in which `node` comes after `other`, directly or not.
    ///
    /// Most pairs are direct. For the rest, one pass over the graph serves 128 others at once.
    pub fn descents(&self, pairs: impl Iterator<Item = (usize, usize)>) -> HashSet<(usize, usize)> {
        let edges = self
            .needs
            .iter()
            .enumerate()
            .flat_map(|(node, needs)| needs.iter().map(move |need| (node, *need)));
        let mut found: HashSet<_> = edges.collect();
        let mut asked: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (node, other) in pairs.filter(|pair| !found.contains(pair)) {
            asked.entry(other).or_default().push(node);
        }
        let asked: Vec<_> = asked.into_iter().collect();
        for batch in asked.chunks(u128::BITS as usize) {
            // For each node, the others of this batch that it is or comes after.
            let mut after = vec![0_u128; self.needs.len()];
            for (bit, (other, _)) in batch.iter().enumerate() {
                after[*other] = 1 << bit;
            }
            for &node in &self.sorted {
                for &need in &self.needs[node] {
                    after[node] |= after[need];
                }
            }
            for (bit, (other, nodes)) in batch.iter().enumerate() {
                let descendants = nodes.iter().filter(|node| *node != other && after[**node] >> bit & 1 == 1);
                found.extend(descendants.map(|node| (*node, *other)));
            }
        }
        found
    }
}

pub(super) fn check_cycles(checker: &mut Checker<'_>, dependencies: &Dependencies, nodes: &[At<'_>]) {
    for cycle in dependencies.cycles() {
        let first = &nodes[cycle[0]];
        let mut names: Vec<_> = cycle.iter().take(MAX_SHOWN).map(|node| nodes[*node].text("name")).collect();
        names.extend((cycle.len() > MAX_SHOWN).then_some("..."));
        names.push(first.text("name"));
        let key = if first.has("depends") { "depends" } else { "dependencies" };
        checker
            .error(&first.field.key(key), format!("dependency cycle: {}", names.join(" -> ").escape_debug()));
    }
}
