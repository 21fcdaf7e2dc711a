//! A worker's shell, around the real host, pod driver and cache.
//!
//! Each job takes effect at its server after one delay, and its result comes back after another. A
//! pause can fall before either, and a crash loses the result but not the effect.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tiphys_cluster::Watched;
use tiphys_model::crash::CONDEMNED;
use tiphys_model::pod::{PodRef, PodView};
use tiphys_model::{Answer, Path, Query, ShardId, Slot, Time};
use tiphys_store::{Error, Found, SlotLease};
use tiphys_worker::decide::{Ask, Batch, Change, Driver, Effect, Host, Load, Mirror, Now, Owner, Resident};

use crate::sim::{DATABASE, Sabotage, Sim};

pub struct Worker {
    pub name: String,
    /// Raised by a crash, so that the results of earlier jobs are lost.
    pub life: u32,
    pub paused_until: Time,
    /// From the coordinator.
    pub cut_off_until: Time,
    pub stale_until: Time,
    host: Host,
    mirror: Mirror,
    leases: BTreeMap<Slot, SlotLease>,
    spent: BTreeSet<SlotLease>,
    /// How much of the API server's log the watch has delivered.
    watched: usize,
    watch_is_due: bool,
    /// A batch, and a large commit.
    committing: [bool; 2],
    reading_mail: bool,
    alarm: Option<Time>,
}

impl Worker {
    pub fn new(index: usize, life: u32, now: Now) -> Self {
        let mirror = Mirror::default();
        Self {
            name: format!("worker-{index}-{life}"),
            life,
            paused_until: now.time,
            cut_off_until: now.time,
            stale_until: now.time,
            host: Host::new(Driver::new(DATABASE.into(), mirror.cache().clone(), 1000, 16, now.instant)),
            mirror,
            leases: BTreeMap::new(),
            spent: BTreeSet::new(),
            watched: 0,
            watch_is_due: false,
            committing: [false; 2],
            reading_mail: false,
            alarm: None,
        }
    }

    fn see(&mut self, event: Watched<PodView>, now: Now) {
        let mut changes = self.mirror.apply(event);
        // The cache's order is random.
        changes
            .sort_by_key(|(Change::Seen(pod) | Change::Left(pod) | Change::Missing(pod))| pod.name.clone());
        changes.iter().for_each(|change| self.host.driver.handle_change(change, now.instant));
    }
}

fn unavailable<T>() -> Result<T, Error> {
    Err(Error::Unavailable("the database is down".into()))
}

impl Sim {
    /// Runs `act` in the worker's process once that is not paused, unless it has crashed.
    pub(crate) fn on_worker(
        &mut self,
        worker: usize,
        life: u32,
        delay: Duration,
        act: impl FnOnce(&mut Self, usize) + 'static,
    ) {
        self.after(delay, move |sim| match &sim.workers[worker] {
            Worker { life: now, .. } if *now != life => {}
            Worker { paused_until, .. } if *paused_until > sim.now => {
                sim.on_worker(
                    worker,
                    life,
                    paused_until.since(sim.now),
                    Box::new(act) as Box<dyn FnOnce(&mut Self, usize)>,
                );
            }
            _ => {
                act(sim, worker);
                sim.start_jobs(worker);
            }
        });
    }

    fn job<T: 'static>(
        &mut self,
        worker: usize,
        effect: impl FnOnce(&mut Self) -> T + 'static,
        done: impl FnOnce(&mut Self, usize, T) + 'static,
    ) {
        let (life, there, back) = (self.workers[worker].life, self.latency(), self.latency());
        self.on_worker(worker, life, Duration::ZERO, move |sim, _| {
            sim.after(there, move |sim| {
                let result = effect(sim);
                sim.on_worker(worker, life, back, move |sim, worker| done(sim, worker, result));
            });
        });
    }

    pub(crate) fn worker_tick(&mut self, worker: usize) {
        let (life, now) = (self.workers[worker].life, self.now);
        self.on_worker(worker, life, Duration::from_secs(1), Self::worker_tick);
        let Worker { name, cut_off_until, spent, .. } = &self.workers[worker];
        if let Some(leader) = self.leader.as_mut().filter(|_| now >= *cut_off_until) {
            leader.placement.heard(now, name);
            spent.iter().for_each(|lease| leader.placement.handed_back(name, lease.slot, lease.epoch));
        }
        self.poll_store(worker);
        self.sweep(worker);
    }

    /// The slow poll, which finds all that a lost message could have told.
    pub(crate) fn poll_store(&mut self, worker: usize) {
        if self.is_database_down() {
            return;
        }
        let name = Some(self.workers[worker].name.clone());
        for slot in self.db.slots.clone() {
            let (lease, own) = (SlotLease { slot: slot.slot, epoch: slot.epoch }, &self.workers[worker]);
            // A fenced worker learns of it from its next commit, if that comes first.
            if let Some(&lost) = own.leases.get(&lease.slot).filter(|held| **held != lease) {
                self.give_up(worker, lost);
            }
            let own = &mut self.workers[worker];
            if slot.owner == name
                && !own.spent.contains(&lease)
                && own.leases.insert(lease.slot, lease).is_none()
            {
                self.relist(worker);
                let busy =
                    self.db.shards.values().filter(|shard| shard.busy && shard.open.slot == lease.slot);
                busy.for_each(|shard| self.workers[worker].host.wake(shard.open.id, lease));
            }
        }
        let (own, now) = (&mut self.workers[worker], self.now);
        for shard in self.db.shards.values().filter(|shard| !shard.mail.is_empty()) {
            own.leases
                .get(&shard.open.slot)
                .into_iter()
                .for_each(|lease| own.host.wake(shard.open.id, *lease));
        }
        let instant = self.clock().instant;
        for (run, slot, discard, _) in
            self.db.discards.values().filter(|(.., due)| due.is_some_and(|due| due <= now))
        {
            let own = &mut self.workers[worker];
            if own.leases.contains_key(slot) {
                let owner = Owner { run: *run, slot: *slot, namespace: discard.namespace.as_str().into() };
                own.host.driver.discard(
                    &owner,
                    PodRef { name: discard.name.clone(), uid: discard.uid.clone() },
                    instant,
                );
            }
        }
    }

    fn sweep(&mut self, worker: usize) {
        let mut gated = self.workers[worker].mirror.cache().gated();
        gated.sort_by(|a, b| a.name.cmp(&b.name));
        for pod in gated {
            let lease = pod.slot.and_then(|slot| self.workers[worker].leases.get(&slot));
            let Some(attempt) =
                pod.attempt.as_ref().filter(|_| lease.is_some_and(|lease| self.db.holds(*lease)))
            else {
                continue;
            };
            let node = self.db.node(attempt.run, &attempt.path).map(|(_, node)| node);
            let head = self.db.shards.get(&attempt.shard).map(|shard| shard.head());
            if !head.is_some_and(|head| tiphys_engine::expects_pod(node.as_ref(), &head, attempt, &pod.uid)) {
                let now = self.clock().instant;
                self.workers[worker].host.driver.sweep(&pod, now);
            }
        }
    }

    pub(crate) fn give_up(&mut self, worker: usize, lease: SlotLease) {
        let own = &mut self.workers[worker];
        own.spent.insert(lease);
        if own.leases.get(&lease.slot) == Some(&lease) {
            own.leases.remove(&lease.slot);
            own.host.drop_slot(lease.slot);
            own.mirror.keep_only(&own.leases.keys().copied().collect());
        }
    }

    pub(crate) fn wake_shard(&mut self, worker: usize, shard: ShardId, slot: Slot) {
        let own = &mut self.workers[worker];
        own.leases.get(&slot).into_iter().for_each(|lease| own.host.wake(shard, *lease));
    }

    /// Drops the watch, with whatever it had not delivered, and lists again.
    pub(crate) fn relist(&mut self, worker: usize) {
        let now = self.clock();
        let own = &mut self.workers[worker];
        own.watched = self.kube.log.len();
        own.see(Watched::ListStarted, now);
        for pod in self.kube.pods.values() {
            if pod.view.slot.is_some_and(|slot| own.leases.contains_key(&slot)) {
                own.see(Watched::Seen(pod.view.clone()), now);
            }
        }
        own.see(Watched::ListEnded, now);
    }

    pub(crate) fn notify_watchers(&mut self) {
        for worker in 0..self.workers.len() {
            if !std::mem::replace(&mut self.workers[worker].watch_is_due, true) {
                let delay = self.latency().max(self.workers[worker].stale_until.since(self.now));
                self.on_worker(worker, self.workers[worker].life, delay, Self::deliver_watch);
            }
        }
    }

    fn deliver_watch(&mut self, worker: usize) {
        let now = self.clock();
        let own = &mut self.workers[worker];
        own.watch_is_due = false;
        for (slot, pod, watched) in &self.kube.log[std::mem::replace(&mut own.watched, self.kube.log.len())..]
        {
            if own.leases.contains_key(slot) {
                own.see(if *watched { Watched::Seen(pod.clone()) } else { Watched::Left(pod.clone()) }, now);
            }
        }
    }

    fn start_jobs(&mut self, worker: usize) {
        let now = self.clock();
        self.workers[worker].host.handle_time(now);
        if !self.workers[worker].committing[0]
            && let Some(batch) = self.workers[worker].host.poll_batch(|| now)
        {
            self.start_commit(worker, 0, batch);
        }
        if !self.workers[worker].committing[1]
            && let Some(batch) = self.workers[worker].host.poll_large()
        {
            self.start_commit(worker, 1, batch);
        }
        while let Some(request) = self.workers[worker].host.driver.poll_request(now.instant) {
            let request = Rc::new(request);
            self.job(
                worker,
                move |sim| (sim.serve_unreliably(&request), request),
                |sim, worker, (reply, request)| {
                    let now = sim.clock().instant;
                    sim.workers[worker].host.driver.handle_reply(&request, reply, now);
                },
            );
        }
        self.workers[worker].host.handle_time(now);
        while let Some(effect) = self.workers[worker].host.poll_effect() {
            match effect {
                Effect::Ask(ask) => self.start_ask(worker, *ask),
                Effect::Fenced(lease) => self.give_up(worker, lease),
                Effect::Trouble(..) => {}
                Effect::Acquit(shards) => shards.into_iter().for_each(|shard| self.db.acquit(shard)),
                Effect::Condemn(ticket, cause) => {
                    let shard = self.db.shards.get_mut(&ticket.shard);
                    shard
                        .into_iter()
                        .for_each(|it| (it.crashes, it.trouble) = (CONDEMNED, Some(cause.clone())));
                }
                Effect::SealWreck(ticket, wreck) => {
                    let seal = move |sim: &mut Self| match sim.fate_of_write() {
                        (true, is_known) => sim
                            .db
                            .seal_wreck(sim.now, ticket.lease, &wreck)
                            .and(if is_known { Ok(()) } else { unavailable() }),
                        (false, _) => unavailable(),
                    };
                    self.job(worker, seal, move |sim, worker, result| {
                        let now = sim.clock();
                        sim.workers[worker].host.handle_wreck_sealed(ticket, result, now);
                    });
                }
                Effect::Discarded { uid, succeeded } => {
                    self.db.discards.retain(|of, _| !succeeded || *of != uid)
                }
            }
        }
        while let Some((ticket, reading)) = self.workers[worker].host.poll_load(now) {
            let load = move |sim: &mut Self| match sim.is_database_down() {
                true => Ok(unavailable()),
                false => {
                    sim.db.load(ticket.lease, ticket.shard, reading).map(|found| sim.with_program(found))
                }
            };
            self.job(worker, load, move |sim, worker, loaded| {
                let Ok(loaded) = loaded else {
                    sim.killed += 1;
                    return sim.crash_worker(worker);
                };
                let now = sim.clock();
                sim.loads.push(ticket.shard);
                sim.workers[worker].host.handle_loaded(ticket, loaded, now);
            });
        }
        self.start_reading_mail(worker);
        self.set_alarm(worker, now);
    }

    fn with_program(&self, found: Found) -> Result<Load, Error> {
        Ok(match found {
            Found::Nothing => Load::Nothing,
            Found::Suspect => Load::Suspect,
            Found::Wreck(wreck) => Load::Wreck(wreck),
            Found::Shard(loaded) => {
                let program = self.db.runs[&loaded.row.run].program.clone();
                Load::Shard(Resident::load(program, *loaded).map_err(Error::Data)?)
            }
        })
    }

    fn set_alarm(&mut self, worker: usize, now: Now) {
        let own = &mut self.workers[worker];
        let turn = (!own.committing[0] && own.host.has_turns()).then_some(now.instant);
        let Some(wake) = own.host.next_wake(now).into_iter().chain(turn).min() else { return };
        let delay = wake.saturating_duration_since(now.instant) + Duration::from_millis(1);
        if own.alarm.is_none_or(|alarm| alarm <= now.time || now.time + delay < alarm) {
            own.alarm = Some(now.time + delay);
            let life = own.life;
            self.on_worker(worker, life, delay, |_, _| {});
        }
    }

    fn start_commit(&mut self, worker: usize, lane: usize, batch: Batch) {
        self.workers[worker].committing[lane] = true;
        let commit = move |sim: &mut Self| {
            let (lands, is_known) = sim.fate_of_write();
            let (now, fenced) = (sim.now, sim.options.sabotage != Some(Sabotage::Fencing));
            let mut write = |(lease, commit): &_| {
                if lands { sim.db.commit(now, *lease, commit, fenced) } else { unavailable() }
            };
            let results: Vec<_> = batch.commits.iter().map(&mut write).collect();
            (batch, results, is_known && !sim.options.reload_always)
        };
        self.job(worker, commit, move |sim, worker, (batch, mut results, is_known)| {
            for (_, commit) in &batch.commits {
                let broken = commit
                    .head
                    .broken
                    .as_ref()
                    .filter(|_| sim.db.unstorable.is_none() && sim.db.damaged.is_none());
                let broken = broken.filter(|cause| {
                    !cause.starts_with("Maximum recursion depth") && !cause.contains("passed the limit")
                });
                assert_eq!(broken, None, "an engine has panicked");
                commit.to_shards.iter().for_each(|(shard, _)| sim.hint_shard(*shard));
                if !commit.to_coordinator.is_empty() {
                    sim.hint_leader();
                }
            }
            if !is_known {
                results.fill_with(|| Err(Error::InDoubt("no answer".into())));
            }
            let now = sim.clock();
            sim.workers[worker].committing[lane] = false;
            sim.workers[worker].host.handle_landed(batch, results, now);
        });
    }

    fn start_reading_mail(&mut self, worker: usize) {
        let own = &mut self.workers[worker];
        let tickets = if own.reading_mail { Vec::new() } else { own.host.poll_mail() };
        if tickets.is_empty() {
            return;
        }
        own.reading_mail = true;
        let shards: Vec<_> = tickets.iter().map(|ticket| ticket.shard).collect();
        let read = move |sim: &mut Self| {
            let mailboxes = shards.iter().filter_map(|id| Some((*id, Ok(sim.db.shards.get(id)?.mailbox()))));
            if sim.is_database_down() { unavailable() } else { Ok(mailboxes.collect()) }
        };
        self.job(worker, read, move |sim, worker, mail| {
            let now = sim.clock();
            sim.workers[worker].reading_mail = false;
            sim.workers[worker].host.handle_mail(&tickets, mail, now);
        });
    }

    fn start_ask(&mut self, worker: usize, Ask { ticket, path, query, program, .. }: Ask) {
        let answer = move |sim: &mut Self| match query {
            // Short pages, so that small loops have several.
            Query::Items { fanout, first, outputs } => {
                let items = sim.db.children(program.run, &fanout).into_iter();
                let mut items: Vec<_> =
                    items.filter(|item| item.path.index() >= Some(first)).take(4).collect();
                let texts = items
                    .iter_mut()
                    .flat_map(|item| outputs.among(&mut Arc::make_mut(&mut item.data).outputs));
                sim.db.read_texts(program.run, texts);
                Answer::Nodes(items)
            }
            Query::Shard => Answer::Nodes(sim.db.shard_nodes(ticket.shard, false)),
            Query::Texts(mut texts) => {
                sim.db.read_texts(program.run, texts.iter_mut());
                Answer::Texts(texts)
            }
            Query::Failures { after } => {
                let place = |path: &Path| (path.depth(), path.clone());
                let mut failed = sim.db.nodes(program.run);
                failed.retain(|node| {
                    node.phase.is_failure() && Some(place(&node.path)) > after.as_ref().map(place)
                });
                failed.sort_by_key(|node| place(&node.path));
                failed.truncate(4);
                Answer::Nodes(failed)
            }
            Query::Parameter { name, key, .. } => {
                Answer::Parameter(sim.config_maps.get(&format!("{name}/{key}")).cloned())
            }
            Query::Recall { cache, key } => Answer::Recalled(sim.caches.get(&(cache, key)).cloned()),
            Query::Remember { cache, key, entry } => {
                sim.caches.insert((cache, key), entry);
                Answer::Remembered
            }
            Query::Upload(_) => Answer::Upload(None),
            // A kubelet removes the logs of a pod that is deleted.
            Query::KeepLogs { pod, logs } => match sim.kube.pods.get(&pod.name) {
                Some(pod) if pod.view.deletion.is_none() => Answer::LogsKept {
                    archived: logs.into_iter().map(|log| log.artifact).collect(),
                    trouble: None,
                },
                _ => Answer::Refused("the pod is deleted".into()),
            },
        };
        self.job(worker, answer, move |sim, worker, answer| {
            sim.workers[worker].host.handle_answer(ticket, path, answer, None)
        });
    }
}
