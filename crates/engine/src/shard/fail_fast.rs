//! `failFast` and failure budgets: when failures keep a template or a loop from starting more.

use tiphys_lang::plan::Budget;
use tiphys_model::{Halt, Node, Path, Role, Stage};

use super::context::Context;
use super::halt;
use crate::Sizes;
use crate::rows::{as_loop, boundary_path, delegation, is_single};

/// A node has failed, which trips the `failFast` of the template that calls it. The items of a
/// fan-out with a failure budget trip it only once that is spent.
pub fn handle_failure(cx: &mut Context, path: &Path) {
    let node = &cx.tree[path];
    let counts = match node.role {
        Role::Step | Role::Task => true,
        Role::Item => {
            cx.limits.sizes().budget_of(node).is_none() || cx.tree.parent(path).is_none_or(is_single)
        }
        _ => false,
    };
    if counts {
        trip(cx, path);
    }
}

/// Halts a loop whose failures have passed what it tolerates.
pub fn weigh_failures(cx: &mut Context, path: &Path) {
    let node = &cx.tree[path];
    let tolerated = tolerated(cx.limits.sizes(), node);
    if tolerated.is_none() && !cx.program.caller_fails_fast(node) {
        return;
    }
    let open = delegation(node).into_iter().flat_map(|shards| shards.open.values());
    let reports = open.chain(node.fanout().map(|fanout| &fanout.done));
    if reports.map(|report| report.tally.failures()).sum::<u32>() > tolerated.unwrap_or(0) {
        trip(cx, path);
        halt::raise(cx, path, Halt::FailFast);
    }
    if cx.tree.is_top(path) {
        report_to_parent(cx);
    }
}

/// For when the budgets may have changed.
pub fn weigh_all(cx: &mut Context) {
    let has_budget = |node: &&Node| node.stage == Stage::Body && tolerated(cx.limits.sizes(), node).is_some();
    for path in cx.tree.nodes().filter(has_budget).map(|node| node.path.clone()).collect::<Vec<_>>() {
        weigh_failures(cx, &path);
    }
}

/// The parent shard weighs the failures of all ranges together.
pub fn report_to_parent(cx: &mut Context) {
    let top = cx.tree.top();
    if let Some(fanout) = top.fanout() {
        cx.outbox.report(&top.path, &fanout.done);
    }
}

/// How many of the loop's items may fail, if it has a failure budget.
pub fn tolerated(sizes: Sizes, node: &Node) -> Option<u32> {
    let fanout = as_loop(node)?;
    Some(match sizes.budget_of(node)? {
        Budget::Count(count) => count,
        Budget::Percent(percent) => (f64::from(fanout.len) * percent / 100.0) as u32,
    })
}

/// Halts the template that calls `path`, if it has `failFast`, as far as it lies in this shard.
fn trip(cx: &mut Context, path: &Path) {
    let node = &cx.tree[path];
    if cx.program.caller_fails_fast(node)
        && let Some(boundary) = boundary_path(node)
    {
        // In the same commit, or the permit that the failure frees would start an item in another shard.
        cx.limits.close(node);
        let scope = if cx.tree.get(&boundary).is_some() { boundary } else { cx.tree.top_path() };
        halt::raise(cx, &scope, Halt::FailFast);
    }
}
