//! Judges the runs as things happen. A violation panics.
//!
//! P1, P2 and P5 are judged from what Kubernetes sees, and hold for any workflow. `workflows` has the rules
//! for the Workflow objects, `items` those for pools, `revisions` those for live retries, and
//! `features` those for generated workflows without pools.

mod barrier;
mod features;
mod items;
mod revisions;
mod sizes;
mod workflows;

use std::collections::{BTreeMap, BTreeSet};

use tiphys_model::control::Batch;
use tiphys_model::pod::{PodId, PodPhase};
use tiphys_model::{Commit, Halt, Path, Phase, RunId, Time};

pub use self::features::Feature;
use self::features::FeatureChecker;
use self::items::Items;
use self::revisions::Revisions;
use self::sizes::SizeChecker;
use self::workflows::WorkflowChecker;
pub use self::workflows::unfinished_work;
use crate::cluster::{PodWrite, Script};
use crate::database::Database;
use crate::objects::{Objects, WorkflowWrite};
use crate::options::Options;

#[derive(Default)]
pub struct Checker {
    /// The pods that could run now, by UID, and the items that do, by `UID/NAME`,
    /// with their run and the limits that they count against.
    live: BTreeMap<String, (RunId, Vec<String>)>,
    /// The UID of the pod that ran each node of each generation.
    ran: BTreeMap<(RunId, u32, String), String>,
    /// The names of the nodes that ran, in order.
    history: Vec<(RunId, String)>,
    parallelism: BTreeMap<RunId, usize>,
    /// The runs whose own limits have been edited, so that `sizes` alone judges them.
    edited: BTreeSet<RunId>,
    sizes: SizeChecker,
    peak: usize,
    finished: BTreeSet<RunId>,
    /// The runs whose unreachable pods someone has given up on.
    forced: BTreeSet<RunId>,
    /// How many runs may be under way.
    most_runs: Option<u32>,
    workflows: WorkflowChecker,
    items: Items,
    items_run: usize,
    revisions: Revisions,
    checks_features: bool,
    features: BTreeMap<RunId, FeatureChecker>,
    /// Until then, faults may delay anything.
    recovered_at: Time,
}

impl Checker {
    pub fn new(options: &Options, recovered_at: Time) -> Self {
        Self {
            checks_features: options.generated,
            most_runs: options.parallelism,
            recovered_at,
            ..Self::default()
        }
    }

    pub fn ran(&self, run: RunId) -> impl Iterator<Item = &str> {
        self.history.iter().filter(move |(of, _)| *of == run).map(|(_, name)| name.as_str())
    }

    pub fn peak(&self) -> usize {
        self.peak
    }

    pub fn features(&self) -> BTreeSet<Feature> {
        self.features.values().flat_map(FeatureChecker::seen).collect()
    }

    pub fn saw_abandon(&mut self, run: RunId) {
        self.forced.insert(run);
    }

    pub fn saw_force_delete(&mut self, uid: &str) {
        self.workflows.saw_force_delete(uid);
    }

    pub fn saw_workflow(&mut self, database: &Database, objects: &Objects, write: &WorkflowWrite) {
        self.workflows.saw_write(&database.runs, write);
        if let Some(run) = database.runs.by_uid(write.object.uid())
            && self.live.values().any(|(of, _)| *of == run.id)
            && !(self.forced.contains(&run.id) && run.phase != Phase::Running)
        {
            self.workflows.check_live(objects, run);
        }
    }

    pub fn saw_unstarted_end(&self, database: &Database, run: RunId) {
        let run = database.run(run);
        if run.message.contains("Terminate") && !self.forced.contains(&run.id) {
            self.workflows.check_halt(run, Halt::Terminate);
        }
    }

    pub fn saw_edit(&mut self, run: RunId, path: &Path) {
        if let Some(features) = self.features.get_mut(&run) {
            features.saw_resume(path);
        }
    }

    /// A wreck ends without an engine, so no feature's rules hold in its run. The others are delayed.
    pub fn saw_damage(&mut self, run: RunId, recovered_at: Time) {
        self.features.remove(&run);
        self.recovered_at = recovered_at;
    }

    pub fn saw_pod(&mut self, database: &Database, objects: &Objects, write: &PodWrite) {
        let (view, script) = (&write.pod.view, &write.pod.script);
        let Some(pod_id) = &view.id else { return };
        let (run, name) = (pod_id.run, &script.node_name);
        let can_run = !(view.gated || view.has_ended() || write.is_gone);
        if !can_run {
            self.live.remove(&view.uid);
        } else if !self.live.contains_key(&view.uid) {
            self.workflows.check_live(objects, database.run(run));
            let limits = match pod_id.path.pool_template() {
                Some(_) if self.edited.contains(&run) => Vec::new(),
                Some(id) => {
                    let size = database.runs.program(run).plan[id].pool.expect("the template has a pool");
                    vec![(format!("pool {id} of {run}"), size.pods as usize)]
                }
                None => self.limits(run, script),
            };
            self.admit(view.uid.clone(), run, name, limits);
        }
        if view.phase == PodPhase::Running {
            match self.ran.insert((run, pod_id.generation, name.clone()), view.uid.clone()) {
                Some(earlier) => assert_eq!(earlier, view.uid, "P2: {name} has run in two pods"),
                None if pod_id.path.is_in_pool() => {}
                None => {
                    self.revisions.saw_start(pod_id, script);
                    self.history.push((run, name.clone()));
                }
            }
        }
        if let Some(features) = self.features.get_mut(&run) {
            features.saw_pod(&write.pod, &pod_id.path, can_run);
        }
    }

    fn limits(&self, run: RunId, script: &Script) -> Vec<(String, usize)> {
        let whole = self.parallelism.get(&run).map(|size| (format!("parallelism of {run}"), *size));
        let all = script.holds.iter().cloned().chain(whole);
        let is_lock = |limit: &str| matches!(limit, "mutex" | "semaphore");
        all.filter(|(limit, _)| !self.edited.contains(&run) || is_lock(limit)).collect()
    }

    fn admit(&mut self, key: String, run: RunId, name: &str, limits: Vec<(String, usize)>) {
        assert!(!self.finished.contains(&run), "P1: {name} can run after its workflow has finished");
        for (limit, size) in &limits {
            let others = self.live.values().filter(|(_, held)| held.contains(limit)).count();
            assert!(others < *size, "P5: {name} exceeds {limit}, whose size is {size}");
        }
        self.live.insert(key, (run, limits.into_iter().map(|(limit, _)| limit).collect()));
        self.peak = self.peak.max(self.live.len());
    }

    /// Kubernetes counts a pod that `is_lost` as ended, so only P2 holds of its items.
    pub fn saw_item_start(&mut self, pod: &PodId, uid: &str, script: &Script, is_lost: bool) {
        let name = &script.node_name;
        self.items.saw_start(pod.run, pod.generation, name);
        if !is_lost {
            self.revisions.saw_start(pod, script);
        }
        self.history.push((pod.run, name.clone()));
        self.items_run += 1;
        if !is_lost {
            self.admit(format!("{uid}/{name}"), pod.run, name, self.limits(pod.run, script));
        }
    }

    /// The pod of a pool starts the attempt that would have had the pod `item`.
    pub fn saw_claim(&self, pod: &PodId, item: &PodId) {
        self.revisions.check_pod(pod, item);
    }

    /// How many items have ended as failures, in all runs and revisions.
    pub fn failed_items(&self) -> usize {
        self.revisions.failed_items()
    }

    pub fn saw_item_end(&mut self, pod: &PodId, uid: &str, name: &str, has_succeeded: bool) {
        self.live.remove(&format!("{uid}/{name}"));
        if has_succeeded {
            self.items.saw_success(pod.run, pod.generation, name);
        }
    }

    /// The pod with this UID has ended, or has been given up.
    pub fn saw_items_cut_off(&mut self, uid: &str) {
        self.live.retain(|key, _| key.split_once('/').is_none_or(|(of, _)| of != uid));
    }

    pub fn items_run(&self) -> usize {
        self.items_run
    }

    pub fn saw_commit(&mut self, now: Time, database: &Database, commit: &Commit) {
        if self.checks_features && database.is_intact() {
            self.items.saw_commit(commit);
        }
        if database.is_intact() {
            self.sizes.saw_commit(database, commit);
        }
        self.revisions.saw_commit(commit);
        if database.is_intact()
            && let Some(cause) = &commit.head.broken
        {
            let is_limit = cause.starts_with("Maximum recursion depth") || cause.contains("passed the limit");
            assert!(is_limit, "an engine has panicked: {cause}");
        }
        if let Some(features) = self.features.get_mut(&commit.run) {
            features.saw_commit(now, self.recovered_at, database, commit);
        }
    }

    /// One of the leader's, once it has landed.
    pub fn saw_batch(&mut self, database: &Database, batch: &Batch) {
        for &(run, ..) in &batch.started {
            let program = database.runs.program(run);
            self.finished.remove(&run);
            // A retry takes the spec as it is now, which may have no limit.
            self.parallelism.remove(&run);
            self.parallelism.extend(program.plan.parallelism.map(|size| (run, size as usize)));
            if let Some(features) = self.features.get_mut(&run) {
                features.saw_retry(program.clone());
            } else if self.checks_features
                && program.spec.generation == 0
                && program.plan.templates.iter().all(|it| it.pool.is_none())
            {
                self.features.insert(run, FeatureChecker::new(program.clone()));
            }
        }
        self.sizes.saw_batch(database, batch);
        self.revisions.saw_batch(database, batch);
        // Their rules take a failure for final.
        batch.revised.iter().for_each(|(run, _)| _ = self.features.remove(run));
        for (run, ..) in batch.overridden.iter().filter(|(.., overrides)| overrides.is_some()) {
            self.edited.insert(*run);
            self.features.remove(run);
        }
        if let Some(most) = self.most_runs {
            let running = database.runs.all().filter(|run| run.phase == Phase::Running).count();
            assert!(running <= most as usize, "P5: {running} runs are under way, and {most} may be");
        }
        for (run, halt, _) in &batch.steered {
            if let Some(halt) = halt.filter(|halt| *halt != Halt::Abandon) {
                self.workflows.check_halt(database.run(*run), halt);
            }
        }
        for &(run, _) in &batch.finished {
            self.finished.insert(run);
            let is_live = self.live.values().any(|(of, _)| *of == run);
            assert!(
                !is_live || self.forced.contains(&run),
                "P1: run {run} has finished with a pod that can still run"
            );
            barrier::check(database, run);
            revisions::check_counts(database, run);
            if let Some(features) = self.features.get_mut(&run) {
                features.saw_barrier();
            }
        }
    }
}
