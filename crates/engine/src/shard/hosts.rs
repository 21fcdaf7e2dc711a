//! `nodeAntiAffinity`: the hosts on which an attempt has failed, which the next one avoids.

use tiphys_model::{Node, Path, Role};

use super::context::Context;
use crate::rows::{boundary_path, fanout_mut};

/// Pods at or under `path` have failed on `hosts`, which the next attempt of a Steps or DAG around them
/// may have to avoid. That attempt may be in a shard above.
pub fn note_failed(cx: &mut Context, path: &Path, hosts: impl IntoIterator<Item = String>) {
    if !cx.program.tracks_failed_hosts {
        return;
    }
    for host in hosts {
        for above in cx.tree.paths_above(path) {
            let node = &cx.tree[&above];
            let avoids = node.role == Role::Attempt
                && cx.program.template_of(node).retry.as_ref().is_some_and(|retry| retry.avoid_hosts);
            if avoids && !node.data.failed_hosts.contains(&host) {
                cx.tree.update_data(&above, |data| data.failed_hosts.push(host.clone()));
            }
        }
        if cx.tree.top().fanout().is_some() {
            cx.tree.update(&cx.tree.top_path(), |node| fanout_mut(node).done.failed_hosts.insert(host));
        }
    }
}

/// Those of this attempt and of the ones before it.
pub fn failed_so_far(attempt: &Node) -> Vec<String> {
    let own = attempt.pod().and_then(|pod| pod.host.as_ref());
    let mut hosts: Vec<_> =
        attempt.data.avoid_hosts.iter().chain(&attempt.data.failed_hosts).chain(own).cloned().collect();
    hosts.sort();
    hosts.dedup();
    hosts
}

/// Those that the Steps or DAG around `node` avoids. The top of a child shard has a copy.
pub fn avoided_by_caller<'a>(cx: &'a Context, node: &Node) -> &'a [String] {
    match boundary_path(node) {
        Some(boundary) => &cx.tree.get(&boundary).unwrap_or(cx.tree.top()).data.avoid_hosts,
        None => &[],
    }
}
