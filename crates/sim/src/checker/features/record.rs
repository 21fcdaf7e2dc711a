//! What the checker has seen of one run: its nodes as committed, in all shards, and its pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tiphys_engine::Program;
use tiphys_lang::plan::{Plan, Template};
use tiphys_model::{Commit, Node, Path, Role, ShardId, Time};

use crate::cluster::{Pod, kubelet};

/// What it may take to act on something without faults: a few hops, each of which may wait for a poll.
const REACTION: Duration = Duration::from_secs(10);

/// When and where a commit has landed.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Time,
    pub recovered_at: Time,
    pub shard: ShardId,
}

impl Moment {
    /// Whether faults no longer explain why something that was `due` has not been acted on.
    pub fn is_long_after(self, due: Time) -> bool {
        self.now > due.max(self.recovered_at) + REACTION
    }
}

/// One row of a commit.
pub struct NodeChange<'a> {
    before: Option<Node>,
    pub node: &'a Node,
}

impl NodeChange<'_> {
    /// Whether this commit is the one that has made `is` true.
    pub fn became(&self, is: impl Fn(&Node) -> bool) -> bool {
        is(self.node) && !self.before.as_ref().is_some_and(is)
    }

    pub fn has_ended(&self) -> bool {
        self.became(|node| node.phase.is_terminal())
    }

    /// A pod that is made again because it never ran is not ordered anew.
    pub fn has_ordered_pod(&self) -> bool {
        self.became(|node| node.attempt().is_some_and(|it| it.stage.is_under_way() || it.pod.incarnation > 0))
    }
}

pub struct Record {
    pub program: Arc<Program>,
    nodes: BTreeMap<Path, Node>,
    /// The nodes of the pods that can run, by UID.
    live: BTreeMap<String, Path>,
    /// The latest state of each pod that could ever run, by UID.
    pods: BTreeMap<String, Pod>,
    resumed: BTreeSet<Path>,
}

impl Record {
    pub fn new(program: Arc<Program>) -> Self {
        let (nodes, live, pods, resumed) = Default::default();
        Self { program, nodes, live, pods, resumed }
    }

    pub fn apply<'a>(&mut self, commit: &'a Commit) -> Vec<NodeChange<'a>> {
        commit.removed.iter().for_each(|path| _ = self.nodes.remove(path));
        for top in &commit.abandoned {
            self.nodes.retain(|path, _| !path.starts_with(top));
        }
        // The top of any other shard is a copy.
        let root = Some(&commit.head.top).filter(|top| top.role == Role::Root);
        let written = root.into_iter().chain(commit.nodes.iter().map(|write| &write.node));
        written
            .map(|node| NodeChange { before: self.nodes.insert(node.path.clone(), node.clone()), node })
            .collect()
    }

    /// Whether the pod has only now become able to run.
    pub fn note_pod(&mut self, pod: &Pod, path: &Path, can_run: bool) -> bool {
        let uid = &pod.view.uid;
        if !pod.view.gated {
            self.pods.insert(uid.clone(), pod.clone());
        }
        if !can_run {
            self.live.remove(uid);
        }
        can_run && self.live.insert(uid.clone(), path.clone()).is_none()
    }

    pub fn note_resume(&mut self, path: &Path) {
        self.resumed.insert(path.clone());
    }

    pub fn was_resumed(&self, path: &Path) -> bool {
        self.resumed.contains(path)
    }

    pub fn plan(&self) -> &Plan {
        &self.program.plan
    }

    pub fn node(&self, path: &Path) -> Option<&Node> {
        self.nodes.get(path)
    }

    pub fn parent(&self, node: &Node) -> Option<&Node> {
        self.node(&node.path.parent()?)
    }

    /// The Steps or DAG around the node.
    pub fn boundary(&self, node: &Node) -> Option<&Node> {
        self.node(&node.path.prefix(node.lineage.boundary?.depth.into()))
    }

    /// The node at `path`, and all below it.
    pub fn under(&self, path: &Path) -> impl Iterator<Item = &Node> {
        self.nodes.range(path..).map(|(_, node)| node).take_while(move |node| node.path.starts_with(path))
    }

    /// The nodes at or below `path` whose pods can run.
    pub fn live_under(&self, path: &Path) -> impl Iterator<Item = &Node> {
        self.live.values().filter(move |live| live.starts_with(path)).filter_map(|live| self.node(live))
    }

    pub fn template(&self, node: &Node) -> Option<&Template> {
        Some(&self.plan()[node.template?])
    }

    /// The template in which the node's step or task is written.
    pub fn owner(&self, node: &Node) -> Option<&Template> {
        Some(&self.plan()[self.plan()[node.site?].owner?])
    }

    /// Whether the node is an item of a loop that is cut into shards.
    pub fn is_sharded_item(&self, node: &Node) -> bool {
        self.is_item(node)
            && self.parent(node).and_then(Node::fanout).is_some_and(|fanout| fanout.delegation.is_some())
    }

    /// A step without a loop also has the role of an item when it gets a shard.
    pub fn is_item(&self, node: &Node) -> bool {
        node.role == Role::Item && node.site.is_some_and(|site| self.plan()[site].items.is_some())
    }

    pub fn pod(&self, node: &Node) -> Option<&Pod> {
        self.pods.get(node.pod()?.uid.as_ref()?)
    }

    /// Whether all the step's own containers have exited 0.
    pub fn has_pod_succeeded(&self, node: &Node) -> bool {
        self.pod(node).is_some_and(|Pod { view, script, .. }| {
            view.containers
                .get(..script.containers.len())
                .is_some_and(|own| own.iter().all(kubelet::has_succeeded))
        })
    }
}

/// Whether `path` is part of the body of `scope`, and not of one of its own hooks.
pub fn is_in_body(path: &Path, scope: &Path) -> bool {
    path != scope && path.starts_with(scope) && path.prefix(scope.depth() + 1).index().is_some()
}
