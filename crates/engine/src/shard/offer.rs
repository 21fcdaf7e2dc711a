//! Handing a fan-out to other shards, and hearing back from them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tiphys_lang::plan::Body;
use tiphys_model::mail::{Offer, Reopen, Report, ToCoordinator};
use tiphys_model::{
    Account, Fanout, Halt, Head, Key, Node, NodeData, Path, Role, Settings, Stage, Summary, Tally, Text, Var,
    Wait,
};

use super::census::{is_single, waiting};
use super::fanout::{fanout_mut, merge, remaining};
use super::limits::{Hold, boundary_path};
use super::permits::Limit;
use super::{Shard, items, retry};

/// The most shards that one offer makes: tens of milliseconds for the coordinator.
const OFFER_SHARDS: usize = 300;
/// For the copies that each of them gets of the small variables that its items read.
const OFFER_BYTES: usize = 16 << 20;

fn inline_bytes(vars: &BTreeMap<String, Var>) -> usize {
    let size = |var: &Var| match var {
        Var::Text(text) => text.size().min(Text::INLINE_BYTES),
        Var::Json(json) => json.to_string().len(),
    };
    vars.iter().map(|(name, var)| name.len() + size(var)).sum()
}

/// The head of the child shard that runs `range` of an offer's items.
pub fn range_head(offer: &Offer, range: Range<u32>) -> Head {
    let mut top = offer.top.clone();
    let NodeData { items, vars, avoid_hosts, .. } = &offer.data;
    let items = items.as_ref().map(|items| items::slice(items, &range));
    top.data = Arc::new(NodeData {
        items,
        vars: vars.clone(),
        avoid_hosts: avoid_hosts.clone(),
        ..NodeData::default()
    });
    let fanout = fanout_mut(&mut top);
    (fanout.offered, fanout.range, fanout.todo) = (false, range.clone(), vec![range.clone()]);
    fanout.done.start = range.start;

    let count = range.end - range.start;
    let wish = offer.wish(&range);
    let wait = Limit { key: wish.key.clone(), size: wish.limit }.wait();
    let slots = offer.slots.and(boundary_path(&top)).map(Key::Template);
    Head {
        generation: offer.generation,
        started_at: offer.started_at,
        slots: offer.slots,
        shared: slots.into_iter().chain([Key::Parallelism, Key::Unscheduled]).collect::<BTreeSet<_>>(),
        accounts: vec![(wish.key, Account { wanted: wish.wanted, held: 0 })],
        summary: Summary {
            pods: Tally::of_unstarted(count.saturating_mul(offer.weight)),
            steps: top.site.map(|site| (site, Tally::of_unstarted(count))).into_iter().collect(),
            waits: BTreeMap::from([(wait, waiting(&top, count))]),
            ..Summary::default()
        },
        top,
        ..Head::default()
    }
}

impl Shard {
    pub(super) fn should_offer(&self, node: &Node, len: u32) -> bool {
        let site = self.program.site_of(node);
        let size = u64::from(self.program.spec.settings.shard_size);
        let pods = u64::from(len) * u64::from(site.weight);
        // Many loops that each fit a shard, such as those inside the items of another, add up.
        let crowded = pods > size / 8 && pods + self.booked_pods() > 2 * size;
        // One at a time, steps and items run in the order written. The ledger does not know that of
        // siblings, and after a pause or a retry it serves whichever shard asks again first.
        let limits = [Hold::Slot, Hold::Parallelism].map(|hold| self.limit(node, hold));
        let in_turn = limits.iter().flatten().any(|limit| limit.size == Some(1));
        (pods > size || crowded) && !site.pinned && !in_turn
    }

    /// A step without a loop is worth a shard if its subtree is large and runs beside others.
    pub(super) fn should_offer_single(&self, node: &Node) -> bool {
        let site = self.program.site_of(node);
        site.weight > self.program.spec.settings.shard_size
            && !site.pinned
            && site.hooks.is_empty()
            && site.exit.is_none()
            && self.limit(node, Hold::Slot).is_none()
            && self.has_siblings(node)
    }

    fn booked_pods(&self) -> u64 {
        let pods = &self.tree.summary.pods;
        // The estimate for a child shard's own items includes the loops inside them.
        let own = self.tree.top().fanout().map_or(0, remaining);
        let weight = self.tree.top().site.map_or(0, |site| self.program.plan[site].weight);
        u64::from(pods.active()) + u64::from(pods.unstarted.saturating_sub(own.saturating_mul(weight)))
    }

    fn has_siblings(&self, node: &Node) -> bool {
        let owner = self.program.site_of(node).owner.map(|owner| &self.program.plan[owner].body);
        match (owner, node.role, node.path.parent().and_then(|group| group.index())) {
            (Some(Body::Steps(groups)), Role::Step, Some(group)) => groups[group as usize].len() > 1,
            (Some(Body::Dag(dag)), ..) => dag.tasks.len() > 1,
            _ => false,
        }
    }

    /// Offers the next of a loop's items, unless a whole window of them is under way.
    fn offer_more(&mut self, path: &Path) {
        let (program, node) = (self.program.clone(), &self.tree[path].clone());
        let (site, Settings { window, shard_size, .. }) = (program.site_of(node), &program.spec.settings);
        let weight = site.weight.max(1);
        let Some((fanout, todo)) = node.fanout().and_then(|fanout| Some((fanout, fanout.todo.first()?)))
        else {
            return;
        };
        if todo.start.saturating_sub(fanout.done.tally.total()) >= *window {
            return;
        }
        let vars = self.caller_vars(node).capture(site);
        let shards = (OFFER_BYTES / inline_bytes(&vars).max(1)).clamp(1, OFFER_SHARDS) as u32;
        let most = (*window).min(shards.saturating_mul((shard_size / weight).max(1)));
        let range = todo.start..todo.end.min(todo.start.saturating_add(most));

        let mut top = Node { data: Arc::default(), ..node.clone() };
        let Fanout { len, digest, .. } = *fanout;
        *fanout_mut(&mut top) = Fanout { len, digest, ..Fanout::default() };
        let boundary = boundary_path(node).and_then(|boundary| self.tree.get(&boundary));
        let gate = self.item_gate(node);
        let offer = Offer {
            top,
            data: NodeData {
                items: node.data.items.as_ref().map(|items| items::slice(items, &range)),
                vars,
                avoid_hosts: boundary.map(|boundary| boundary.data.avoid_hosts.clone()).unwrap_or_default(),
                ..NodeData::default()
            },
            first: range.start,
            len: range.end - range.start,
            weight,
            slots: self.limit(node, Hold::Slot).and_then(|slots| slots.size),
            generation: self.head.generation,
            started_at: self.head.started_at,
            gate: (gate.key, gate.size.unwrap_or_default()),
        };
        self.share_limits(node);
        self.commit.to_coordinator.push(ToCoordinator::Offer(Box::new(offer)));
        let rest = Some(range.end..todo.end).filter(|rest| !rest.is_empty());
        if rest.is_some() {
            // In the next turn, so that no commit has more than one offer of this loop.
            self.starved.push(path.clone());
        } else if !is_single(node) {
            self.tree.update_data(path, |data| data.items = None);
        }
        self.tree.update(path, |node| fanout_mut(node).todo = Vec::from_iter(rest));
    }

    /// Passes on what the child shards must know, and says whether they have all sealed.
    pub(super) fn await_shards(&mut self, path: &Path) -> bool {
        let node = self.tree[path].clone();
        let Some(fanout) = node.fanout() else { return false };
        if let Some(order) = fanout.reopen.clone() {
            // Once halted there is nothing to run again, but the shards' reports are still needed.
            let order = if node.halt.is_some() {
                Reopen { generation: order.generation, ..Reopen::default() }
            } else {
                let vars = self.caller_vars(&node).capture(self.program.site_of(&node));
                Reopen { vars, started_at: self.head.started_at, ..order }
            };
            self.share_limits(&node);
            self.tree.update(path, |node| fanout_mut(node).reopen = None);
            self.commit.to_coordinator.push(ToCoordinator::Reopen { fanout: path.clone(), order });
        }
        if node.halt.is_none() {
            self.offer_more(path);
        }
        let unoffered = self.tree[path].fanout().map_or(0, remaining);
        let left = fanout.len.saturating_sub(fanout.done.tally.total() + unoffered);
        if left == 0 {
            let uncounted = fanout.len.saturating_sub(fanout.done.tally.total());
            // Gathering comes through here for each page, and a commit in doubt would start it again.
            if uncounted > 0 {
                self.tree.update(path, |node| fanout_mut(node).done.tally.unstarted += uncounted);
            }
            return true;
        }
        if let Some(halt) = node.halt.filter(|_| node.halt > fanout.forwarded) {
            self.tree.update(path, |node| fanout_mut(node).forwarded = Some(halt));
            self.commit.to_coordinator.push(ToCoordinator::Halt { fanout: path.clone(), halt });
        }
        self.waits.set(path, Wait::Shards, left);
        false
    }

    pub(super) fn on_report(&mut self, path: &Path, mut report: Report) {
        let awaited =
            |node: &Node| node.stage == Stage::Body && node.fanout().is_some_and(|fanout| fanout.offered);
        if !self.tree.get(path).is_some_and(awaited) {
            return;
        }
        retry::note_failed_hosts(self, path, std::mem::take(&mut report.failed_hosts));
        // The run can no longer succeed. Its pods may finish, so that a manual retry has less to do.
        if let Some(cause) = &report.broken {
            self.head.broken.get_or_insert_with(|| cause.clone());
            self.halt(&self.tree.top.clone(), Halt::FailFast);
        }
        let failed = report.tally.failures() > 0;
        self.tree.update(path, |node| {
            let fanout = fanout_mut(node);
            if report.sealed {
                fanout.open.remove(&report.start);
                merge(&mut fanout.done, report);
            } else {
                fanout.open.insert(report.start, report);
            }
        });
        if failed {
            self.weigh_failures(path);
        }
        self.wake(path);
    }
}
