use tiphys_model::mail::LetterId;
use tiphys_model::{Node, NodeData, Phase, State};

use super::*;

const SLOTS: u16 = 12;

/// A mailbox, and the rows that its batches have left. It is reloaded from those before every step, unless
/// told otherwise, so each test also shows that nothing lives in memory alone.
struct Bench {
    mailbox: Mailbox,
    stored: Snapshot,
    layout: Layout,
    reloads: bool,
}

fn fanout() -> Path {
    "0.0.0".parse().unwrap()
}

fn template() -> Key {
    Key::Template("0".parse().unwrap())
}

fn mutexes(names: &[&str]) -> Key {
    Key::Locks(names.iter().map(|name| Lock::Mutex { namespace: "n".into(), name: (*name).into() }).collect())
}

fn semaphore() -> Lock {
    Lock::ConfigMap { namespace: "n".into(), name: "sizes".into(), key: "k".into() }
}

fn change(key: &Key, wanted: i64, held: i64) -> PermitChange {
    PermitChange { key: key.clone(), limit: None, wanted, held, close: false }
}

fn grants(batch: &Batch) -> Vec<(ShardId, u32)> {
    let grant = |(shard, letter): &(ShardId, ToShard)| match letter {
        ToShard::Grant { count, .. } => Some((*shard, *count)),
        _ => None,
    };
    batch.letters.iter().filter_map(grant).collect()
}

fn created(batch: &Batch) -> Vec<ShardId> {
    batch.created.iter().map(|(shard, _)| shard.id).collect()
}

fn open_run(id: i64, priority: i32, created_at: i64) -> OpenRun {
    OpenRun { id: RunId(id), priority, created_at: Time(created_at), shard_size: 500, ..OpenRun::default() }
}

impl Bench {
    fn new(workers: u16) -> Self {
        let slots = |worker| (0..SLOTS).filter(|slot| slot % workers == worker).map(Slot).collect();
        let layout = Layout { workers: (0..workers).map(slots).collect() };
        Self {
            mailbox: Mailbox::load(Snapshot::default(), SLOTS),
            stored: Snapshot::default(),
            layout,
            reloads: true,
        }
    }

    fn step(&mut self, letters: Vec<Inbound>, instructions: Vec<Instruction>) -> Batch {
        if self.reloads {
            self.mailbox = Mailbox::load(self.stored.clone(), SLOTS);
        }
        let sealed = letters.iter().filter(|it| it.letter == ToCoordinator::Sealed).map(|it| it.from);
        let sealed: Vec<_> = sealed.collect();
        let batch =
            self.mailbox.step(Time(7), &self.layout, Post { letters, ..Post::default() }, instructions);
        let stored = &mut self.stored;
        stored.shards.retain(|shard| !sealed.contains(&shard.id));
        stored.shards.extend(batch.created.iter().map(|(shard, _)| shard.clone()));
        stored.shards.extend(batch.unsealed.iter().map(|id| self.mailbox.shards[id].clone()));
        stored.last_shard = created(&batch).into_iter().fold(stored.last_shard, ShardId::max);
        let started = batch.started.iter().map(|(run, ..)| &self.mailbox.runs[run].run);
        stored.runs.extend(started.map(|run| OpenRun { halt: None, paused: false, ..run.clone() }));
        for &(id, halt, paused) in &batch.steered {
            let run = stored.runs.iter_mut().find(|run| run.id == id).unwrap();
            (run.halt, run.paused) = (halt, paused);
        }
        stored.accounts.retain(|(_, shard, _)| batch.accounts.iter().all(|(_, changed, _)| changed != shard));
        stored
            .accounts
            .extend(batch.accounts.iter().filter(|(.., standings)| !standings.is_empty()).cloned());
        stored.closed.extend(batch.closed.clone());
        for (finished, _) in &batch.finished {
            stored.runs.retain(|run| run.id != *finished);
            stored.closed.retain(|(run, _)| run != finished);
        }
        batch
    }

    fn instruct(&mut self, instruction: Instruction) -> Batch {
        self.step(Vec::new(), vec![instruction])
    }

    fn start(&mut self, run: OpenRun) -> ShardId {
        created(&self.instruct(Instruction::Start { run, head: Box::default(), weight: 1 }))[0]
    }

    fn send(&mut self, from: ShardId, letter: ToCoordinator) -> Batch {
        self.step(vec![Inbound { id: LetterId(1), from, letter, children: Vec::new() }], Vec::new())
    }

    fn permits(&mut self, from: ShardId, change: PermitChange) -> Vec<(ShardId, u32)> {
        grants(&self.send(from, ToCoordinator::Permits(vec![change])))
    }

    fn offer(&mut self, from: ShardId, len: u32, gate: (Key, u32)) -> Batch {
        let top = Node { path: fanout(), state: State::Fanout(Box::default()), ..Node::default() };
        let data = NodeData::default();
        let offer = Offer {
            pool: None,
            top,
            data,
            first: 0,
            len,
            weight: 1,
            template_limit: None,
            generation: 0,
            started_at: Time(0),
            gate,
        };
        self.send(from, ToCoordinator::Offer(Box::new(offer)))
    }

    fn by_worker(&self, amounts: impl IntoIterator<Item = (ShardId, u32)>) -> Vec<u32> {
        let mut sums = vec![0; self.layout.workers.len()];
        for (shard, amount) in amounts {
            let slot = self.mailbox.shard(shard).unwrap().slot;
            sums[self.layout.workers.iter().position(|slots| slots.contains(&slot)).unwrap()] += amount;
        }
        sums
    }
}

#[test]
fn a_large_run_and_its_cap_are_spread_evenly_over_the_workers() {
    let mut bench = Bench::new(3);
    let root = bench.start(open_run(1, 0, 0));
    let batch = bench.offer(root, 150_000, (Key::Unscheduled, 4500));
    assert_eq!(bench.by_worker(batch.created.iter().map(|(shard, _)| (shard.id, shard.items))), [50_000; 3]);
    assert_eq!(bench.by_worker(grants(&batch)), [1500; 3]);
    assert_eq!(grants(&batch).into_iter().map(|(shard, _)| shard).collect::<Vec<_>>(), created(&batch)[..9]);
}

#[test]
fn a_narrow_limit_serves_the_earliest_items_and_a_wide_one_every_worker() {
    let mut bench = Bench::new(3);
    let root = bench.start(open_run(1, 0, 0));
    let batch = bench.offer(root, 6000, (template(), 600));
    let shards = created(&batch);
    assert_eq!(grants(&batch), [(shards[0], 500), (shards[1], 100)]);
    assert_eq!(bench.permits(shards[0], change(&template(), 0, -7)), [(shards[1], 7)]);

    let root = bench.start(open_run(2, 0, 0));
    let batch = bench.offer(root, 6000, (Key::Parallelism, 1200));
    assert_eq!(bench.by_worker(grants(&batch)), [400; 3]);
}

#[test]
fn what_the_parent_holds_counts_against_the_limit() {
    let mut bench = Bench::new(1);
    let root = bench.start(open_run(1, 0, 0));
    bench.permits(root, PermitChange { limit: Some(5), ..change(&Key::Parallelism, 0, 3) });
    let batch = bench.offer(root, 1000, (Key::Parallelism, 5));
    assert_eq!(grants(&batch), [(created(&batch)[0], 2)]);
}

#[test]
fn a_closed_limit_starts_nothing_with_the_slot_that_the_failure_freed() {
    let mut bench = Bench::new(1);
    let root = bench.start(open_run(1, 0, 0));
    let first = created(&bench.offer(root, 1000, (template(), 2)))[0];
    assert_eq!(bench.permits(first, PermitChange { close: true, ..change(&template(), 0, -1) }), []);
    assert_eq!(grants(&bench.send(first, ToCoordinator::Sealed)), []);
}

#[test]
fn a_seal_frees_grants_that_were_still_under_way() {
    let mut bench = Bench::new(1);
    let root = bench.start(open_run(1, 0, 0));
    let shards = created(&bench.offer(root, 1000, (template(), 2)));
    assert_eq!(grants(&bench.send(shards[0], ToCoordinator::Sealed)), [(shards[1], 2)]);
}

#[test]
fn a_lock_goes_to_the_higher_priority_and_then_to_the_older_workflow() {
    let mut bench = Bench::new(1);
    let key = mutexes(&["m"]);
    let runs = [open_run(1, 0, 0), open_run(2, 0, 20), open_run(3, 0, 10), open_run(4, 1, 30)];
    let roots = runs.map(|run| bench.start(run));
    let granted: Vec<_> = roots.iter().flat_map(|root| bench.permits(*root, change(&key, 1, 0))).collect();
    assert_eq!(granted, [(roots[0], 1)]);
    for (holder, next) in [(0, 3), (3, 2), (2, 1)] {
        assert_eq!(bench.permits(roots[holder], change(&key, 0, -1)), [(roots[next], 1)]);
    }
}

#[test]
fn several_locks_are_taken_all_at_once_and_their_waiter_keeps_its_place_in_each_queue() {
    let mut bench = Bench::new(1);
    let [holder, both, late] = [1, 2, 3].map(|id| bench.start(open_run(id, 0, id)));
    bench.permits(holder, change(&mutexes(&["a"]), 1, 0));
    assert_eq!(bench.permits(both, change(&mutexes(&["a", "b"]), 1, 0)), []);
    assert_eq!(bench.permits(late, change(&mutexes(&["b"]), 1, 0)), []);
    assert_eq!(bench.permits(holder, change(&mutexes(&["a"]), 0, -1)), [(both, 1)]);
}

#[test]
fn a_waiter_does_not_block_the_run_that_it_waits_for() {
    let mut bench = Bench::new(1);
    let [older, holder] = [1, 2].map(|id| bench.start(open_run(id, 0, id)));
    bench.permits(holder, change(&mutexes(&["a"]), 1, 0));
    bench.permits(older, change(&mutexes(&["a", "b"]), 1, 0));
    assert_eq!(bench.permits(holder, change(&mutexes(&["b"]), 1, 0)), [(holder, 1)]);
}

#[test]
fn a_semaphore_waits_for_its_size_and_lowering_it_evicts_nobody() {
    let mut bench = Bench { reloads: false, ..Bench::new(1) };
    let (root, key) = (bench.start(open_run(1, 0, 0)), Key::Locks(vec![semaphore()]));
    assert_eq!(bench.permits(root, change(&key, 5, 0)), []);
    assert_eq!(grants(&bench.instruct(Instruction::Resize { lock: semaphore(), size: 3 })), [(root, 3)]);
    assert!(bench.instruct(Instruction::Resize { lock: semaphore(), size: 1 }).is_empty());
    assert_eq!(bench.permits(root, change(&key, 0, -2)), []);
    assert_eq!(bench.permits(root, change(&key, 0, -1)), [(root, 1)]);

    let denied = bench.instruct(Instruction::Deny { lock: semaphore(), message: "gone".into() });
    assert_eq!(denied.letters, [(root, ToShard::Deny { key: key.clone(), message: "gone".into() })]);
    assert_eq!(bench.permits(root, change(&key, 0, -1)), [], "its size is unknown again");
}

#[test]
fn the_barrier_and_the_workflows_lock_wait_for_the_last_shard() {
    let mut bench = Bench::new(1);
    let [root, next] = [1, 2].map(|id| bench.start(open_run(id, 0, id)));
    for shard in [root, next] {
        bench.permits(shard, change(&mutexes(&["m"]), 1, 0));
    }
    let children = created(&bench.offer(root, 1000, (Key::Unscheduled, 5000)));
    let early = bench.send(root, ToCoordinator::Sealed);
    assert_eq!(
        early.letters,
        [children[0], children[1]].map(|child| (child, ToShard::Halt(Halt::Terminate)))
    );
    for batch in [early, bench.send(children[0], ToCoordinator::Sealed)] {
        assert_eq!((grants(&batch), batch.finished), (vec![], vec![]));
    }
    let last = bench.send(children[1], ToCoordinator::Sealed);
    assert_eq!((grants(&last), last.finished), (vec![(next, 1)], vec![(RunId(1), Time(7))]));
    assert!(bench.stored.accounts.iter().all(|(run, ..)| *run == RunId(2)));
}

#[test]
fn a_halt_only_rises_and_a_pause_reaches_every_shard_old_and_new() {
    let mut bench = Bench::new(1);
    let (run, root) = (RunId(1), bench.start(open_run(1, 0, 0)));
    let halt = |halt| Instruction::Halt { run, halt, command: None };
    assert_eq!(bench.instruct(halt(Halt::Terminate)).letters, [(root, ToShard::Halt(Halt::Terminate))]);
    assert!(bench.instruct(halt(Halt::Stop)).is_empty());

    bench.instruct(Instruction::Pause { run, paused: true });
    let batch = bench.offer(root, 400, (Key::Parallelism, 0));
    let child = created(&batch)[0];
    assert_eq!(batch.letters, [(child, ToShard::Pause(true))]);
    let resumed = bench.instruct(Instruction::Pause { run, paused: false });
    assert_eq!(resumed.letters, [root, child].map(|shard| (shard, ToShard::Pause(false))));

    let forward = |fanout| ToCoordinator::Halt { fanout, halt: Halt::Stop };
    assert_eq!(bench.send(root, forward(fanout())).letters, [(child, ToShard::Halt(Halt::Stop))]);
    assert_eq!(bench.send(root, forward(fanout().child(1))).letters, []);
}

#[test]
fn a_retry_reopens_only_the_shards_with_failures() {
    let mut bench = Bench::new(1);
    let root = OpenShard { id: ShardId(1), run: RunId(1), items: 1, ..OpenShard::default() };
    let order = Reopen { generation: 1, failed: true, ..Reopen::default() };
    let reopen = Instruction::Reopen { run: open_run(1, 0, 0), root: root.clone(), reopen: order.clone() };
    assert_eq!(bench.instruct(reopen.clone()).unsealed, [root.id]);
    assert!(bench.instruct(reopen).is_empty(), "an instruction that was in doubt is given again");

    let child = |start: u32, phase| {
        let mut report = Report { start, sealed: true, ..Report::default() };
        report.tally.add(phase);
        let id = ShardId(i64::from(start) + 2);
        (OpenShard { id, parent: Some(root.id), top: fanout(), start, ..root.clone() }, report)
    };
    let children = vec![child(0, Phase::Succeeded), child(1, Phase::Failed)];
    let report = children[0].1.clone();
    let letter = ToCoordinator::Reopen { fanout: fanout(), order: order.clone() };
    let batch = bench.step(vec![Inbound { id: LetterId(1), from: root.id, letter, children }], Vec::new());
    assert_eq!(batch.unsealed, [ShardId(3)]);
    let expected = [
        (root.id, ToShard::Report { fanout: fanout(), report }),
        (ShardId(3), ToShard::Pause(false)),
        (ShardId(3), ToShard::Reopen(order)),
    ];
    assert_eq!(batch.letters, expected);
}

#[test]
fn a_reopened_loop_hears_of_a_shard_whose_seal_the_leader_has_not_read() {
    let mut bench = Bench::new(1);
    let root = bench.start(open_run(1, 0, 0));
    let (child, _) = bench.offer(root, 600, (template(), 1)).created.remove(0);
    let mut report = Report { sealed: true, ..Report::default() };
    report.tally.add(Phase::Failed);
    let order = Reopen { revision: 1, failed: true, ..Reopen::default() };
    let (letter, children) =
        (ToCoordinator::Reopen { fanout: fanout(), order }, vec![(child, report.clone())]);
    let batch = bench.step(vec![Inbound { id: LetterId(1), from: root, letter, children }], Vec::new());
    assert_eq!(
        (batch.unsealed, batch.letters),
        (vec![], vec![(root, ToShard::Report { fanout: fanout(), report })])
    );
}

#[test]
fn no_limit_is_exceeded_or_left_unused_whatever_the_shards_do() {
    for seed in 1..=40_u64 {
        let mut state = seed;
        let mut below = |bound: i64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) as i64 % bound
        };
        let mut bench = Bench { reloads: seed % 2 == 0, ..Bench::new(3) };
        let size = 1 + below(1500);
        let root = bench.start(open_run(1, 0, 0));
        let batch = bench.offer(root, 3000, (template(), size as u32));
        let mut accounts: BTreeMap<_, _> =
            created(&batch).into_iter().map(|shard| (shard, Account { wanted: 500, held: 0 })).collect();
        let mut granted = grants(&batch);
        while !accounts.is_empty() {
            for (shard, count) in granted {
                let account = accounts.get_mut(&shard).unwrap();
                (account.wanted, account.held) =
                    (account.wanted - i64::from(count), account.held + i64::from(count));
            }
            let held: i64 = accounts.values().map(|account| account.held).sum();
            let is_wanted = accounts.values().any(|account| account.wanted > 0);
            assert!(held == size || held < size && !is_wanted, "seed {seed}: {held} of {size} are held");

            let pick = below(accounts.len() as i64) as usize;
            let (&shard, account) = accounts.iter_mut().nth(pick).unwrap();
            granted = if below(10) == 0 {
                accounts.remove(&shard);
                grants(&bench.send(shard, ToCoordinator::Sealed))
            } else {
                let (withdrawn, returned) = (below(account.wanted / 4 + 1), below(account.held + 1));
                (account.wanted, account.held) = (account.wanted - withdrawn, account.held - returned);
                bench.permits(shard, change(&template(), -withdrawn, -returned))
            };
        }
        assert_eq!(bench.stored.accounts, [], "seed {seed}");
    }
}

#[test]
fn a_pool_hears_of_a_return_that_a_new_leader_reads_first() {
    let (mut bench, pool) = (Bench::new(1), tiphys_model::TemplateId(0));
    let root = bench.start(open_run(1, 0, 0));
    bench.permits(root, PermitChange { limit: Some(5), ..change(&Key::Pool(pool), 1, 0) });
    let batch = bench.send(root, ToCoordinator::Permits(vec![change(&Key::Pool(pool), 0, -1)]));
    assert_eq!(batch.letters, [(root, ToShard::Demand(pool, 0))]);
}
