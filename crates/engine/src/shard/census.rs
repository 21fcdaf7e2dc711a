//! Keeps a shard's `Summary` in step with its nodes, one change at a time.

use std::collections::BTreeMap;

use tiphys_model::{FailureGroup, Items, Node, Path, Phase, Role, SiteId, State, Summary, Wait, Waiting};

use super::fanout::remaining;
use super::tree::Tree;
use crate::Program;

/// Longer messages and names are cut in a summary, which every commit rewrites. The node has them whole.
const MAX_TEXT: usize = 256;

/// What one node adds to the summary.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Mark {
    pod: Option<Phase>,
    call: Option<(SiteId, Phase)>,
    /// Items without a node, and the pods that they stand for.
    unstarted: Option<(SiteId, u32, u32)>,
    progress: (u32, u32),
    ended: bool,
}

impl Mark {
    pub fn of(program: &Program, node: &Node) -> Self {
        // Argo counts the members of a containerSet besides their pod.
        let ((done, total), members) = (progress(node), &node.data.members);
        let succeeded = members.iter().filter(|member| member.phase == Phase::Succeeded).count();
        let progress = (done.saturating_add(succeeded as u32), total.saturating_add(members.len() as u32));
        let mut mark = Self { ended: node.phase.is_terminal(), progress, ..Self::default() };
        match (&node.state, node.site) {
            (State::Fanout(fanout), Some(site)) => {
                let items = remaining(fanout);
                mark.unstarted = Some((site, items, items.saturating_mul(program.plan[site].weight)));
            }
            (_, Some(site)) if node.role != Role::Attempt => mark.call = Some((site, node.phase)),
            _ => {}
        }
        mark.pod = (node.pod().is_some() && !is_cache_hit(node)).then_some(node.phase);
        mark
    }

    pub fn add_to(self, summary: &mut Summary, node: &Node) {
        Self::default().replace_in(summary, self, node);
    }

    /// Takes this mark out of the summary and puts `new`, the mark that `node` has now, in.
    pub fn replace_in(self, summary: &mut Summary, new: Self, node: &Node) {
        if self == new {
            return;
        }
        if let Some(phase) = self.pod {
            summary.pods.remove(phase);
        }
        if let Some(phase) = new.pod {
            summary.pods.add(phase);
        }
        if let Some((site, phase)) = self.call {
            summary.steps.entry(site).or_default().remove(phase);
        }
        if let Some((site, phase)) = new.call {
            summary.steps.entry(site).or_default().add(phase);
        }
        if let Some((site, items, pods)) = self.unstarted {
            let step = summary.steps.entry(site).or_default();
            step.unstarted = step.unstarted.saturating_sub(items);
            summary.pods.unstarted = summary.pods.unstarted.saturating_sub(pods);
        }
        if let Some((site, items, pods)) = new.unstarted {
            let step = summary.steps.entry(site).or_default();
            step.unstarted = step.unstarted.saturating_add(items);
            summary.pods.unstarted = summary.pods.unstarted.saturating_add(pods);
        }
        let shift = |sum: u64, old: u32, new: u32| (sum + u64::from(new)).saturating_sub(old.into());
        summary.progress.0 = shift(summary.progress.0, self.progress.0, new.progress.0);
        summary.progress.1 = shift(summary.progress.1, self.progress.1, new.progress.1);
        if new.ended && !self.ended {
            add_ending(summary, node);
        }
    }
}

fn add_ending(summary: &mut Summary, node: &Node) {
    for (resource, seconds) in node.pod().iter().flat_map(|pod| &pod.resources) {
        *summary.resources.entry(resource.clone()).or_default() += seconds;
    }
    if node.phase.is_failure() && matches!(node.state, State::Pod(_) | State::Suspend { .. } | State::Skipped)
    {
        summary.add_failures(&FailureGroup {
            template: node.template,
            phase: node.phase,
            message: cut(&node.message),
            exit_code: node.pod().and_then(|pod| pod.exit_code),
            host: node.pod().and_then(|pod| pod.host.clone()),
            count: 1,
            path: node.path.clone(),
            name: cut(&node.name),
        });
    }
}

/// A leaf's share of Argo's `progress`, as done and total.
pub(crate) fn progress(node: &Node) -> (u32, u32) {
    let (done, total) = match &node.state {
        State::Pod(pod) => pod.progress.unwrap_or((0, 1)),
        State::Suspend { .. } => (0, 1),
        _ => return (0, 0),
    };
    (if node.phase == Phase::Succeeded { total } else { done }, total)
}

pub(crate) fn is_cache_hit(node: &Node) -> bool {
    node.data.memo.as_ref().is_some_and(|memo| memo.hit)
}

/// Whether the node is a single step in the guise of a fan-out.
pub(crate) fn is_single(node: &Node) -> bool {
    node.data.items == Some(Items::Single)
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].to_owned()
}

/// What each blocked node waits for. A node says so again each time it is stepped.
#[derive(Debug, Default)]
pub(super) struct Waits {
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

pub(super) fn waiting(node: &Node, count: u32) -> Waiting {
    Waiting { count, path: node.path.clone(), name: cut(&node.name), message: cut(&node.message) }
}
