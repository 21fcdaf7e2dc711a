//! The loop over events, and what a test does to the world. `inspect` has what it asks.

mod inspect;

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tiphys_coordinator::decide::Order;
use tiphys_engine::{Program, root_head};
use tiphys_model::control::OpenRun;
use tiphys_model::mail::{Edit, Reopen};
use tiphys_model::{Halt, Phase, RunId, RunSpec, Settings, ShardId, Source, Time};

pub use self::inspect::Tree;
use crate::checker::Checker;
use crate::clock::{Clock, Timers};
use crate::cluster::Cluster;
use crate::database::{Damage, Database};
use crate::event::{Event, ToLeader};
use crate::faults::{Fault, Faults, WorkerFault};
use crate::leader::Leader;
use crate::network::Network;
use crate::options::{Options, Sabotage};
use crate::rng::Rng;
use crate::worker::Worker;
use crate::world::World;

/// P4: a run that has not finished this long after the last fault is stuck.
const PATIENCE: Duration = Duration::from_secs(3 * 3600);
/// After the last fault has begun: its length, a request that it held up, a lease, and backoff.
const RECOVERY: Duration = Duration::from_secs(120);
const RESUME_EVERY: Duration = Duration::from_secs(4);

pub struct Sim {
    options: Options,
    world: World,
    faults: Faults,
    leader: Leader,
    workers: Vec<Worker>,
    /// How much of the API server's log the checker and the workers have been told of.
    announced: usize,
}

impl Sim {
    pub fn new(options: Options) -> Self {
        let (clock, mut rng) = (Clock::new(), Rng(options.seed));
        let faults_end = clock.now() + options.chaos;
        let recovery = match options {
            // Each reload waits out a backoff, which is a fault that never ends.
            Options { reload_always: true, .. } => PATIENCE,
            Options { chaos: Duration::ZERO, .. } => Duration::ZERO,
            _ => RECOVERY,
        };
        let mut world = World {
            clock,
            events: Timers::default(),
            network: Network::new(rng.fork(), faults_end),
            database: Database::new(options.sabotage != Some(Sabotage::Fencing)),
            cluster: Cluster::new(rng.fork(), &options),
            checker: Checker::new(options.generated, faults_end + recovery),
        };
        let (mut faults, mut leader) = (Faults::new(rng, faults_end, options.workers), Leader::default());
        leader.handle(&mut world, ToLeader::Elect);
        let workers =
            (0..options.workers).map(|index| Worker::start(&mut world, index, options.reload_always));
        let workers = workers.collect();
        world.after(faults.first_delay(), Event::Fault);
        if options.generated {
            world.after(RESUME_EVERY, Event::Resume);
        }
        let mut sim = Self { options, world, faults, leader, workers, announced: 0 };
        // The workers' first heartbeats come before the leader gives out slots.
        sim.pass(Duration::ZERO);
        sim.handle(Event::Leader(ToLeader::Tick));
        sim
    }

    pub(crate) fn run_while(&mut self, deadline: Time, go_on: impl Fn(&Self) -> bool) {
        while go_on(self) {
            let next = self.world.events.next_time().into_iter().chain(self.world.cluster.next_wake()).min();
            let Some(now) = next.filter(|next| *next <= deadline) else { return };
            self.world.clock.advance_to(now);
            match self.world.events.pop_due(now) {
                Some(event) => self.handle(event),
                None => self.world.cluster.handle_time(now),
            }
            self.announce_pod_writes();
        }
    }

    fn handle(&mut self, event: Event) {
        let Self { world, leader, workers, .. } = self;
        match event {
            Event::Leader(message) => leader.handle(world, message),
            Event::Message(to, message) => {
                if let Some(worker) = workers.iter_mut().find(|worker| worker.name() == to) {
                    worker.handle_message(world, message);
                }
            }
            Event::InWorker(process, callback) => {
                workers[process.worker].handle_callback(world, process, callback)
            }
            Event::AtServer(effect) => effect(world),
            Event::LateRequest(request) => _ = world.cluster.serve(world.clock.now(), &request),
            Event::Fault => {
                if let Some((fault, until_next)) = self.faults.deal(world.now()) {
                    world.after(until_next, Event::Fault);
                    self.inject(fault);
                }
            }
            Event::Resume => {
                world.after(RESUME_EVERY, Event::Resume);
                let waiting: Vec<_> =
                    world.database.suspended().map(|(run, shard, path)| (run, shard, path.clone())).collect();
                for (run, shard, path) in waiting {
                    self.send_edit(
                        run,
                        shard,
                        Edit { path, phase: Some(Phase::Succeeded), ..Edit::default() },
                    );
                }
            }
        }
    }

    fn inject(&mut self, fault: Fault) {
        let (now, world) = (self.world.now(), &mut self.world);
        match fault {
            Fault::Worker(index, fault) => self.workers[index].handle_fault(world, fault),
            Fault::StopDatabase(length) => world.database.stop_until(now + length),
            Fault::KillLeader(length) => self.leader.kill(world, length),
            Fault::DeleteGatedPods => world.cluster.delete_gated_pods(now),
        }
    }

    fn announce_pod_writes(&mut self) {
        let World { cluster, checker, .. } = &mut self.world;
        let news = &cluster.log()[std::mem::replace(&mut self.announced, cluster.log().len())..];
        news.iter().for_each(|write| checker.saw_pod(write));
        if !news.is_empty() {
            self.workers.iter_mut().for_each(|worker| worker.handle_pod_writes(&mut self.world));
        }
    }

    pub(crate) fn change_cluster(&mut self, change: impl FnOnce(&mut Cluster)) {
        change(&mut self.world.cluster);
        self.announce_pod_writes();
    }

    pub(crate) fn change_cluster_after(
        &mut self,
        delay: Duration,
        change: impl FnOnce(&mut Cluster, Time) + 'static,
    ) {
        let event = |world: &mut World| change(&mut world.cluster, world.clock.now());
        self.world.after(delay, Event::AtServer(Box::new(event)));
    }

    pub fn pass(&mut self, time: Duration) {
        let until = self.world.now() + time;
        self.run_while(until, |_| true);
        self.world.clock.advance_to(until);
    }

    /// Runs until the workflow has passed the barrier.
    pub fn finish(&mut self, run: RunId) -> Phase {
        self.run_while(self.world.now().max(self.faults.end()) + PATIENCE, |sim| {
            !sim.phase(run).is_terminal()
        });
        assert!(self.phase(run).is_terminal(), "P4: run {run} is stuck on {:#?}", self.summary(run).waits);
        self.phase(run)
    }

    /// Runs until the faults are over, and no pod has our finalizer or is still to be deleted.
    pub fn settle(&mut self) {
        self.pass(self.faults.end().since(self.world.now()) + Duration::from_secs(30));
        let is_left = |Self { world, .. }: &Self| {
            world.cluster.pods().any(|pod| pod.view.tracked)
                || world.database.discards().any(|row| row.due.is_some())
        };
        self.run_while(self.world.now() + PATIENCE, is_left);
        assert!(!is_left(self), "pods are left over: {:?}", self.pod_names());
    }

    /// `name` is Argo's name for the lock.
    pub fn set_semaphore(&mut self, name: &str, size: u32) {
        self.leader.set_semaphore(name, size);
    }

    pub fn set_config_map(&mut self, name: &str, key: &str, value: &str) {
        self.world.cluster.set_config_map(name, key, value);
    }

    /// Submits a Workflow with this `spec`, in YAML. The first is called `wf`, the next `wf-2`.
    pub fn submit(&mut self, spec: &str) -> RunId {
        let spec = tiphys_lang::yaml::parse_value(spec).unwrap_or_else(|error| panic!("bad YAML: {error}"));
        let id = self.world.database.next_run();
        let name = if id.0 == 1 { "wf".to_owned() } else { format!("wf-{id}") };
        let metadata = json!({"name": name, "namespace": "default", "uid": format!("uid-of-{name}")});
        let workflow = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": metadata, "spec": spec});
        let Options { shard_size, unscheduled_cap, window, max_nodes, .. } = self.options;
        let settings = Settings { shard_size, unscheduled_cap, window, max_nodes, ..Settings::default() };
        self.start(compile(
            id,
            RunSpec { generation: 0, source: Source { workflow, ..Source::default() }, settings },
        ))
    }

    pub(crate) fn start(&mut self, program: Arc<Program>) -> RunId {
        let (id, shard_size, now) = (program.run, program.spec.settings.shard_size, self.world.now());
        let priority = program.plan.spec["priority"].as_i64().unwrap_or_default() as i32;
        let run = OpenRun { id, priority, created_at: now, shard_size, ..OpenRun::default() };
        let (head, weight) = (Box::new(root_head(&program, now)), program.plan[program.plan.entry].weight);
        self.world.database.put_run(program, run.clone());
        self.order(Order::Start { run, head, weight });
        id
    }

    fn order(&mut self, order: Order) {
        self.leader.order(&mut self.world, order);
    }

    pub fn halt(&mut self, run: RunId, halt: Halt) {
        self.world.checker.saw_halt(run, halt);
        self.order(Order::Halt { run, halt, command: None });
    }

    pub fn pause(&mut self, run: RunId, paused: bool) {
        self.order(Order::Pause { run, paused });
    }

    /// Edits the Suspend node with this display name. `edit.path` is filled in.
    pub fn edit(&mut self, run: RunId, name: &str, edit: Edit) {
        self.send_edit(run, self.shard_of(run, name), Edit { path: self.node(run, name).path, ..edit });
    }

    fn send_edit(&mut self, run: RunId, shard: ShardId, edit: Edit) {
        self.world.checker.saw_edit(run, &edit.path);
        self.order(Order::Edit { shard, edit, command: None });
    }

    /// A manual retry of what `failed`, and of the nodes named in `restart`, with new `parameters`.
    pub fn retry(&mut self, run: RunId, failed: bool, restart: &[&str], parameters: &[(&str, &str)]) {
        let restart = restart.iter().map(|name| self.node(run, name).path).collect();
        let database = &mut self.world.database;
        let row = database.run(run);
        let mut spec = RunSpec { generation: row.program.spec.generation + 1, ..row.program.spec.clone() };
        if !parameters.is_empty() {
            let parameters = parameters.iter().map(|(name, value)| json!({"name": name, "value": value}));
            spec.source.workflow["spec"]["arguments"]["parameters"] = parameters.collect();
        }
        let order = Reopen { generation: spec.generation, failed, restart, ..Reopen::default() };
        let open = OpenRun { halt: None, paused: false, ..row.open.clone() };
        let root = database.shard(open.root).expect("a finished run has a root").open.clone();
        database.put_run(compile(run, spec), open.clone());
        self.order(Order::Reopen { run: open, root, order });
    }

    pub fn stop_database(&mut self, length: Duration) {
        self.inject(Fault::StopDatabase(length));
    }

    /// Kills a worker, and starts a new one in its place.
    pub fn crash_worker(&mut self, worker: usize) {
        self.inject(Fault::Worker(worker, WorkerFault::Crash));
    }

    /// The run's root shard can store nothing more.
    pub fn spoil_root(&mut self, run: RunId) {
        let root = self.world.database.run(run).open.root;
        self.world.database.spoil(root);
    }

    /// As `spoil_root`, for the shard that has the node with this display name.
    pub fn spoil_shard_of(&mut self, run: RunId, name: &str) {
        let shard = self.shard_of(run, name);
        self.world.database.spoil(shard);
    }

    /// Damages one of the run's unsealed shards, the `which`th if they are counted round, and has its worker
    /// load it again. False if there is none.
    pub fn damage(&mut self, run: RunId, which: usize, damage: Damage) -> bool {
        let open = self.world.database.shards().filter(|shard| shard.open.run == run && !shard.sealed);
        let Some(shard) = open.cycle().nth(which).map(|shard| shard.open.id) else { return false };
        self.world.database.damage(shard, damage);
        self.world.checker.saw_damage(run, self.world.clock.now() + PATIENCE);
        true
    }
}

fn compile(run: RunId, spec: RunSpec) -> Arc<Program> {
    let describe = |errors: Vec<_>| errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    Arc::new(Program::new(run, spec).unwrap_or_else(|errors| panic!("invalid spec:\n{}", describe(errors))))
}
