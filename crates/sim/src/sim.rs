//! The clock, the queue of events, and what a test does to the world or asks of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};
use tiphys_coordinator::decide::Order;
use tiphys_engine::{Program, names, root_head, view};
use tiphys_model::control::OpenRun;
use tiphys_model::mail::{Edit, Reopen};
use tiphys_model::{CacheEntry, Halt, Node, Phase, RunId, RunSpec, Settings, ShardId, Source, Summary, Time};
use tiphys_worker::decide::Now;

use crate::checker::Checker;
use crate::db::{Damage, Db, RunRow};
use crate::kube::Kube;
use crate::leader::Leader;
use crate::rng::Rng;
use crate::worker::Worker;

pub const DATABASE: &str = "simulated";
const EPOCH: Time = Time(1_800_000_000_000);
/// P4: a run that has not finished this long after the last fault is stuck.
const PATIENCE: Duration = Duration::from_secs(3 * 3600);

#[derive(Clone, Debug)]
pub struct Options {
    pub seed: u64,
    pub shard_size: u32,
    pub workers: usize,
    pub unscheduled_cap: u32,
    pub window: u32,
    pub max_nodes: u32,
    /// Drops every engine after each of its commits, so that it carries on from its rows alone.
    pub reload_always: bool,
    /// For how long faults are injected.
    pub chaos: Duration,
    pub sabotage: Option<Sabotage>,
}

impl Default for Options {
    fn default() -> Self {
        let Settings { shard_size, unscheduled_cap, window, max_nodes, .. } = Settings::default();
        Self {
            seed: 0,
            shard_size,
            workers: 2,
            unscheduled_cap,
            window,
            max_nodes,
            reload_always: false,
            chaos: Duration::ZERO,
            sabotage: None,
        }
    }
}

/// A safeguard to take away, to show that the checker notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    /// Pods start as they are created.
    Gate,
    /// The store checks neither epoch nor version.
    Fencing,
    /// A write reaches whichever pod has the name.
    Uid,
}

/// A finished run as a user sees it, less what only the clock and the scheduler decide.
#[derive(Debug, PartialEq)]
pub struct Tree {
    pub phase: Phase,
    pub message: String,
    pub nodes: Map<String, Value>,
}

type Event = Box<dyn FnOnce(&mut Sim)>;

pub struct Sim {
    pub(crate) options: Options,
    pub(crate) now: Time,
    origin: Instant,
    pub(crate) rng: Rng,
    events: BTreeMap<(Time, u64), Event>,
    scheduled: u64,
    pub(crate) db: Db,
    pub(crate) kube: Kube,
    pub(crate) checker: Checker,
    pub(crate) leader: Option<Leader>,
    pub(crate) orders: Vec<Order>,
    pub(crate) workers: Vec<Worker>,
    pub(crate) chaos_until: Time,
    pub(crate) database_down_until: Time,
    pub(crate) caches: BTreeMap<(String, String), CacheEntry>,
    /// Sizes by Argo's name for the lock.
    pub semaphores: BTreeMap<String, u32>,
    /// Values by `name/key`.
    pub config_maps: BTreeMap<String, String>,
    /// Every load of a shard so far.
    pub loads: Vec<ShardId>,
    /// How many processes have died of [`Self::damage`].
    pub killed: u32,
}

impl Sim {
    pub fn new(options: Options) -> Self {
        let start = Now { time: EPOCH, instant: Instant::now() };
        let mut sim = Self {
            now: start.time,
            origin: start.instant,
            rng: Rng(options.seed),
            events: BTreeMap::new(),
            scheduled: 0,
            db: Db::new(),
            kube: Kube::default(),
            checker: Checker::default(),
            leader: None,
            orders: Vec::new(),
            workers: (0..options.workers).map(|index| Worker::new(index, 0, start)).collect(),
            chaos_until: EPOCH + options.chaos,
            database_down_until: EPOCH,
            caches: BTreeMap::new(),
            semaphores: BTreeMap::new(),
            config_maps: BTreeMap::new(),
            loads: Vec::new(),
            killed: 0,
            options,
        };
        sim.elect_leader();
        (0..sim.workers.len()).for_each(|worker| sim.worker_tick(worker));
        sim.leader_tick();
        let calm = sim.rng.millis(1000);
        sim.after(calm, Self::wreak_havoc);
        sim
    }

    pub(crate) fn clock(&self) -> Now {
        Now { time: self.now, instant: self.origin + self.now.since(EPOCH) }
    }

    pub(crate) fn after(&mut self, delay: Duration, event: impl FnOnce(&mut Self) + 'static) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), Box::new(event));
    }

    pub(crate) fn run_while(&mut self, deadline: Time, go_on: impl Fn(&Self) -> bool) {
        while go_on(self)
            && let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= deadline)
        {
            self.now = next.key().0;
            next.remove()(self);
        }
    }

    pub fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        self.run_while(until, |_| true);
        self.now = until;
    }

    /// Runs until the workflow has passed the barrier.
    pub fn finish(&mut self, run: RunId) -> Phase {
        self.run_while(self.now.max(self.chaos_until) + PATIENCE, |sim| !sim.phase(run).is_terminal());
        assert!(self.phase(run).is_terminal(), "P4: run {run} is stuck on {:#?}", self.summary(run).waits);
        self.phase(run)
    }

    /// Runs until the faults are over, and no pod has our finalizer or is still to be deleted.
    pub fn settle(&mut self) {
        self.pass(self.chaos_until.since(self.now) + Duration::from_secs(30));
        let is_owed = |sim: &Self| sim.db.discards.values().any(|(.., due)| due.is_some());
        let is_left = |sim: &Self| sim.kube.pods.values().any(|pod| pod.view.tracked) || is_owed(sim);
        self.run_while(self.now + PATIENCE, is_left);
        assert!(!is_left(self), "pods are left over: {:?}", self.pod_names());
    }

    /// Submits a Workflow with this `spec`, in YAML. The first is called `wf`, the next `wf-2`.
    pub fn submit(&mut self, spec: &str) -> RunId {
        let spec = tiphys_lang::yaml::parse_value(spec).unwrap_or_else(|error| panic!("bad YAML: {error}"));
        let id = RunId(self.db.runs.len() as i64 + 1);
        let name = if id.0 == 1 { "wf".to_owned() } else { format!("wf-{id}") };
        let metadata = json!({"name": name, "namespace": "default", "uid": format!("uid-of-{name}")});
        let workflow = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": metadata, "spec": spec});
        let Options { shard_size, unscheduled_cap, window, max_nodes, .. } = self.options;
        let settings = Settings { shard_size, unscheduled_cap, window, max_nodes, ..Settings::default() };
        let program = compile(
            id,
            RunSpec { generation: 0, source: Source { workflow, ..Source::default() }, settings },
        );
        self.start(program)
    }

    pub(crate) fn start(&mut self, program: Arc<Program>) -> RunId {
        let (id, shard_size) = (program.run, program.spec.settings.shard_size);
        let priority = program.plan.spec["priority"].as_i64().unwrap_or_default() as i32;
        let open = OpenRun { id, priority, created_at: self.now, shard_size, ..OpenRun::default() };
        let (head, weight) =
            (Box::new(root_head(&program, self.now)), program.plan[program.plan.entry].weight);
        self.checker.parallelism.extend(program.plan.parallelism.map(|size| (id, size as usize)));
        let row = RunRow {
            program,
            open: open.clone(),
            phase: Phase::Pending,
            message: String::new(),
            finished_at: None,
        };
        self.db.runs.insert(id, row);
        self.order(Order::Start { run: open, head, weight });
        id
    }

    pub fn halt(&mut self, run: RunId, halt: Halt) {
        self.checker.forced.extend((halt == Halt::Abandon).then_some(run));
        self.order(Order::Halt { run, halt, command: None });
    }

    /// The run's root shard can store nothing more.
    pub fn spoil_root(&mut self, run: RunId) {
        self.db.unstorable = Some(self.db.runs[&run].open.root);
    }

    /// As `spoil_root`, for the shard that has the node with this display name.
    pub fn spoil_shard_of(&mut self, run: RunId, name: &str) {
        self.db.unstorable = self.db.node(run, &self.node(run, name).path).map(|(shard, _)| shard);
    }

    /// Damages one of the run's unsealed shards, the `which`th if they are counted round, and has its worker
    /// load it again. False if there is none.
    pub fn damage(&mut self, run: RunId, which: usize, damage: Damage) -> bool {
        let open = self.db.shards.values().filter(|shard| shard.open.run == run && !shard.sealed);
        let Some(shard) = open.cycle().nth(which).map(|shard| shard.open.id) else { return false };
        self.db.damaged = Some((shard, damage));
        self.db.shards.entry(shard).and_modify(|shard| shard.version += 1);
        true
    }

    pub fn pause(&mut self, run: RunId, paused: bool) {
        self.order(Order::Pause { run, paused });
    }

    /// Edits the Suspend node with this display name. `edit.path` is filled in.
    pub fn edit(&mut self, run: RunId, name: &str, edit: Edit) {
        let path = self.node(run, name).path;
        let (shard, _) = self.db.node(run, &path).expect("the node was just read");
        self.order(Order::Edit { shard, edit: Edit { path, ..edit }, command: None });
    }

    /// A manual retry of what `failed`, and of the nodes named in `restart`, with new `parameters`.
    pub fn retry(&mut self, run: RunId, failed: bool, restart: &[&str], parameters: &[(&str, &str)]) {
        let restart = restart.iter().map(|name| self.node(run, name).path).collect();
        let row = self.db.runs.get_mut(&run).expect("the run exists");
        let mut spec = RunSpec { generation: row.program.spec.generation + 1, ..row.program.spec.clone() };
        if !parameters.is_empty() {
            let parameters = parameters.iter().map(|(name, value)| json!({"name": name, "value": value}));
            spec.source.workflow["spec"]["arguments"]["parameters"] = parameters.collect();
        }
        let order = Reopen { generation: spec.generation, failed, restart, ..Reopen::default() };
        (row.program, row.phase, row.open.halt, row.open.paused) =
            (compile(run, spec), Phase::Pending, None, false);
        let (run, root) = (row.open.clone(), self.db.shards[&row.open.root].open.clone());
        self.order(Order::Reopen { run, root, order });
    }

    pub fn phase(&self, run: RunId) -> Phase {
        self.db.runs[&run].phase
    }

    pub fn summary(&self, run: RunId) -> Summary {
        self.db.summary(run)
    }

    pub fn elapsed(&self) -> Duration {
        self.now.since(EPOCH)
    }

    /// The first node that Argo would show under this display name.
    pub fn find(&self, run: RunId, name: &str) -> Option<Node> {
        self.db
            .nodes(run)
            .into_iter()
            .find(|node| view::is_visible(node) && names::display_name(node) == name)
    }

    pub fn node(&self, run: RunId, name: &str) -> Node {
        self.find(run, name)
            .unwrap_or_else(|| panic!("there is no node {name} in {:#?}", self.tree(run).nodes))
    }

    /// The top node of the shard that has the node with this display name.
    pub fn top_of_shard(&self, run: RunId, name: &str) -> Node {
        let (shard, _) = self.db.node(run, &self.node(run, name).path).expect("the node was just read");
        self.db.shards[&shard].head().top
    }

    pub fn tree(&self, run: RunId) -> Tree {
        let row = &self.db.runs[&run];
        let mut nodes = view::nodes(&row.program, &self.db.nodes(run), &self.summary(run));
        for node in nodes.values_mut().filter_map(Value::as_object_mut) {
            node.retain(|field, _| {
                !["startedAt", "finishedAt", "hostNodeName", "resourcesDuration"].contains(&&**field)
            });
        }
        Tree { phase: row.phase, message: row.message.clone(), nodes }
    }

    /// The names of the nodes whose pods have run, in order.
    pub fn ran(&self, run: RunId) -> Vec<&str> {
        self.checker.history.iter().filter(|(of, _)| *of == run).map(|(_, name)| name.as_str()).collect()
    }

    pub fn pod_names(&self) -> Vec<&str> {
        self.kube.pods.keys().map(String::as_str).collect()
    }

    pub fn manifest(&self, run: RunId, name: &str) -> &Value {
        let pod =
            names::pod_name(&self.db.runs[&run].program, &self.node(run, name)).expect("it is a pod's node");
        &self.kube.pods[&pod].manifest
    }

    /// The most pods that could run at one time.
    pub fn peak(&self) -> usize {
        self.checker.peak
    }

    pub fn shards(&self) -> usize {
        self.db.shards.len()
    }

    /// Of the records and the large texts written to the store.
    pub fn bytes_written(&self) -> usize {
        self.db.bytes
    }

    /// The rows written to the store, and the writes to the API server.
    pub fn writes(&self) -> (u64, u64) {
        (self.db.writes, self.kube.writes)
    }
}

fn compile(run: RunId, spec: RunSpec) -> Arc<Program> {
    let describe = |errors: Vec<_>| errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    Arc::new(Program::new(run, spec).unwrap_or_else(|errors| panic!("invalid spec:\n{}", describe(errors))))
}
