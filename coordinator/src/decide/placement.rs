//! Which worker has which slot.
//!
//! A move raises the slot's epoch, which fences the old owner, so any move is safe. What is decided here
//! is only when one is worth its cost: the new owner must load the shards and list their pods.

use std::collections::BTreeMap;
use std::time::Duration;

use tiphys_model::{Epoch, Slot, Time};
use tiphys_store::SlotOwner;

/// How long a worker may take to hand back a slot before it is simply fenced.
const RECALL_PATIENCE: Duration = Duration::from_secs(2);
/// A worker that has missed this many beats gets nothing new, though it keeps what it has.
const SILENCE: Duration = Duration::from_secs(3);
/// Between changes of membership, load moves no more often than this, and only for this many pods.
const LEVELLING_PAUSE: Duration = Duration::from_secs(5);
const LEVELLING_GAP: u64 = 400;

/// The slots of each worker that can take new shards.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub workers: Vec<Vec<Slot>>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Moves {
    /// To commit, and then to pass to [`Placement::moved`].
    pub moves: Vec<SlotOwner>,
    /// To ask their owners for.
    pub recalls: Vec<SlotOwner>,
}

#[derive(Debug)]
pub struct Placement {
    lease: Duration,
    seats: Vec<Seat>,
    members: BTreeMap<String, Member>,
    /// The workers among which the slots were last shared out, and when.
    shared_among: Vec<String>,
    shared_at: Time,
}

#[derive(Debug)]
struct Seat {
    now: SlotOwner,
    /// Who is to have it once it is handed back, and when we stop waiting for that.
    recall: Option<(String, Time)>,
    handed_back: bool,
}

#[derive(Debug)]
struct Member {
    /// Its lease runs from here.
    heard: Time,
    connected: bool,
    leaving: bool,
}

/// A worker's slots in a plan.
struct Share<'a> {
    worker: &'a str,
    slots: Vec<usize>,
    load: u64,
}

impl Placement {
    /// `slots` are all of them, in order. Their owners have one lease in which to find the new leader.
    pub fn new(now: Time, lease: Duration, slots: Vec<SlotOwner>) -> Self {
        let mut placement = Self {
            lease,
            seats: Vec::new(),
            members: BTreeMap::new(),
            shared_among: Vec::new(),
            shared_at: now,
        };
        placement.reload(now, slots);
        placement
    }

    /// Replaces what is known of the slots, after a move that was in doubt.
    pub fn reload(&mut self, now: Time, slots: Vec<SlotOwner>) {
        for owner in slots.iter().filter_map(|slot| slot.owner.clone()) {
            self.members.entry(owner).or_insert(Member { heard: now, connected: false, leaving: false });
        }
        let mut old = std::mem::take(&mut self.seats).into_iter();
        let seat = |slot: SlotOwner| match old.next() {
            Some(seat) if seat.now == slot => seat,
            _ => Seat { now: slot, recall: None, handed_back: false },
        };
        self.seats = slots.into_iter().map(seat).collect();
        self.shared_among.clear();
    }

    /// The worker has connected, or says that it can work.
    pub fn heard(&mut self, now: Time, worker: &str) {
        let leaving = self.members.get(worker).is_some_and(|member| member.leaving);
        self.members.insert(worker.into(), Member { heard: now, connected: true, leaving });
    }

    /// It keeps its slots until its lease lapses: it may be cut off from us alone, and still at work.
    pub fn disconnected(&mut self, worker: &str) {
        if let Some(member) = self.members.get_mut(worker) {
            member.connected = false;
        }
    }

    pub fn leaving(&mut self, worker: &str) {
        if let Some(member) = self.members.get_mut(worker) {
            member.leaving = true;
        }
    }

    pub fn handed_back(&mut self, worker: &str, slot: Slot, epoch: Epoch) {
        if let Some(seat) = self.seats.get_mut(usize::from(slot.0)) {
            seat.handed_back |= seat.now.epoch == epoch && seat.now.owner.as_deref() == Some(worker);
        }
    }

    /// Starts every lease afresh. Silence during our own outage or pause says nothing about a worker.
    pub fn excuse_all(&mut self, now: Time) {
        self.members.values_mut().for_each(|member| member.heard = member.heard.max(now));
    }

    pub fn moved(&mut self, moves: &[SlotOwner]) {
        for to in moves {
            self.seats[usize::from(to.slot.0)] = Seat { now: to.clone(), recall: None, handed_back: false };
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = &SlotOwner> {
        self.seats.iter().map(|seat| &seat.now)
    }

    pub fn owner(&self, slot: Slot) -> Option<&str> {
        self.seats.get(usize::from(slot.0))?.now.owner.as_deref()
    }

    /// How many slots have nobody who is known to work on them.
    pub fn unowned(&self, now: Time) -> usize {
        self.slots().filter(|slot| !slot.owner.as_ref().is_some_and(|owner| self.is_fit(now, owner))).count()
    }

    /// A slot that is being recalled counts for the worker that will have it.
    pub fn layout(&self, now: Time) -> Layout {
        let shares = self.shares(now, &[]).into_iter().filter(|share| !share.slots.is_empty());
        let slots = |share: Share| share.slots.iter().map(|index| self.seats[*index].now.slot).collect();
        Layout { workers: shares.map(slots).collect() }
    }

    /// `loads` are the estimated pods of each slot's unsealed shards.
    pub fn plan(&mut self, now: Time, loads: &[u64]) -> Moves {
        self.members.retain(|worker, member| {
            let owns = || self.seats.iter().any(|seat| seat.now.owner.as_ref() == Some(worker));
            member.connected || owns()
        });
        let mut shares = self.shares(now, loads);
        let load = |index: usize| loads.get(index).copied().unwrap_or(0);

        let is_placed = |index: &usize| shares.iter().any(|share| share.slots.contains(index));
        let mut orphans: Vec<usize> =
            (0..self.seats.len()).filter(|index| self.is_free(now, *index) && !is_placed(index)).collect();
        orphans.sort_by_key(|index| std::cmp::Reverse(load(*index)));
        for index in orphans {
            let key = |share: &&mut Share| (if load(index) > 0 { share.load } else { 0 }, share.slots.len());
            if let Some(share) = shares.iter_mut().min_by_key(key) {
                share.slots.push(index);
                share.load += load(index);
            }
        }

        let workers: Vec<String> = shares.iter().map(|share| share.worker.to_owned()).collect();
        let due =
            workers != self.shared_among || now >= self.shared_at + LEVELLING_PAUSE && is_lopsided(&shares);
        if due {
            level(&mut shares, load);
        }
        let mut targets: Vec<Option<String>> = vec![None; self.seats.len()];
        for share in &shares {
            share.slots.iter().for_each(|index| targets[*index] = Some(share.worker.to_owned()));
        }
        if due {
            (self.shared_among, self.shared_at) = (workers, now);
        }
        self.steer(now, targets)
    }

    fn steer(&mut self, now: Time, targets: Vec<Option<String>>) -> Moves {
        let mut plan = Moves::default();
        for (index, target) in targets.into_iter().enumerate() {
            let is_free = self.is_free(now, index);
            let seat = &mut self.seats[index];
            if is_free {
                if target.is_some() || seat.now.owner.is_some() {
                    let epoch = Epoch(seat.now.epoch.0 + 1);
                    plan.moves.push(SlotOwner { slot: seat.now.slot, owner: target, epoch });
                }
            } else if let Some(target) = target {
                match &mut seat.recall {
                    Some((heir, _)) => *heir = target,
                    None if seat.now.owner.as_ref() == Some(&target) => {}
                    None => {
                        seat.recall = Some((target, now + RECALL_PATIENCE));
                        plan.recalls.push(seat.now.clone());
                    }
                }
            }
        }
        plan
    }

    /// Whether the slot can move without asking anybody.
    fn is_free(&self, now: Time, index: usize) -> bool {
        let seat = &self.seats[index];
        let owner = seat.now.owner.as_ref().and_then(|owner| self.members.get(owner));
        seat.handed_back
            || seat.recall.as_ref().is_some_and(|(_, until)| now >= *until)
            || owner.is_none_or(|member| member.leaving || now >= member.heard + self.lease)
    }

    fn is_fit(&self, now: Time, worker: &str) -> bool {
        let fit = |member: &Member| {
            member.connected && !member.leaving && now < member.heard + SILENCE.min(self.lease)
        };
        self.members.get(worker).is_some_and(fit)
    }

    fn shares(&self, now: Time, loads: &[u64]) -> Vec<Share<'_>> {
        let share = |worker| {
            let is_theirs = |index: &usize| match &self.seats[*index] {
                Seat { recall: Some((heir, _)), .. } => heir == worker,
                seat => seat.now.owner.as_ref() == Some(worker) && !seat.handed_back,
            };
            let slots: Vec<usize> = (0..self.seats.len()).filter(is_theirs).collect();
            Share { worker, load: slots.iter().filter_map(|index| loads.get(*index)).sum(), slots }
        };
        self.members.keys().filter(|worker| self.is_fit(now, worker)).map(share).collect()
    }
}

fn is_lopsided(shares: &[Share]) -> bool {
    let loads = || shares.iter().map(|share| share.load);
    loads().min().zip(loads().max()).is_some_and(|(least, most)| most > 2 * least + LEVELLING_GAP)
}

/// Evens out the load, and then the number of slots by moving empty ones. Each pass lowers the sum of the
/// squares, so both loops end.
fn level(shares: &mut [Share], load: impl Fn(usize) -> u64) {
    let shift = |shares: &mut [Share], from: usize, position: usize, to: usize| {
        let index = shares[from].slots.remove(position);
        shares[from].load -= load(index);
        shares[to].load += load(index);
        shares[to].slots.push(index);
    };
    let places = |shares: &[Share]| -> Vec<(usize, usize)> {
        (0..shares.len()).flat_map(|from| (0..shares[from].slots.len()).map(move |at| (from, at))).collect()
    };
    while let Some(to) = (0..shares.len()).min_by_key(|to| shares[*to].load) {
        let gain = |&(from, position): &(usize, usize)| {
            let moved = load(shares[from].slots[position]);
            u128::from(moved) * u128::from((shares[from].load - shares[to].load).saturating_sub(moved))
        };
        let Some((from, position)) =
            places(shares).into_iter().max_by_key(gain).filter(|best| gain(best) > 0)
        else {
            break;
        };
        shift(shares, from, position, to);
    }
    while let Some(to) = (0..shares.len()).min_by_key(|to| shares[*to].slots.len()) {
        let count = |share: usize| shares[share].slots.len();
        let spare =
            |&(from, at): &(usize, usize)| count(from) > count(to) + 1 && load(shares[from].slots[at]) == 0;
        let Some((from, position)) =
            places(shares).into_iter().filter(spare).max_by_key(|(from, _)| count(*from))
        else {
            break;
        };
        shift(shares, from, position, to);
    }
}

#[cfg(test)]
mod tests;
