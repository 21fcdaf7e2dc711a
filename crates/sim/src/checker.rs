//! Judges P1, P2 and P5 as things happen, from what Kubernetes sees. A violation panics.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_model::pod::PodPhase;
use tiphys_model::{Phase, Role, RunId, SiteId, Tally};

use crate::db::Db;
use crate::kube::Pod;

#[derive(Default)]
pub struct Checker {
    /// The pods that could run now, by UID, with their run and the limits that they count against.
    live: BTreeMap<String, (RunId, Vec<String>)>,
    /// The UID of the pod that ran each node of each generation.
    ran: BTreeMap<(RunId, u32, String), String>,
    /// The names of the nodes that ran, in order.
    pub history: Vec<(RunId, String)>,
    pub parallelism: BTreeMap<RunId, usize>,
    pub peak: usize,
    finished: BTreeSet<RunId>,
    /// The runs whose unreachable pods someone has given up on.
    pub forced: BTreeSet<RunId>,
}

impl Checker {
    pub fn saw_pod(&mut self, pod: &Pod, gone: bool) {
        let (view, name) = (&pod.view, &pod.script.node_name);
        let Some(attempt) = &view.attempt else { return };
        let run = attempt.run;
        if view.gated || view.has_ended() || gone {
            self.live.remove(&view.uid);
        } else if !self.live.contains_key(&view.uid) {
            assert!(!self.finished.contains(&run), "P1: {name} can run after its workflow has finished");
            let whole = self.parallelism.get(&run).map(|size| (format!("parallelism of {run}"), *size));
            let limits: Vec<_> = pod.script.holds.iter().cloned().chain(whole).collect();
            for (key, size) in &limits {
                let others = self.live.values().filter(|(_, held)| held.contains(key)).count();
                assert!(others < *size, "P5: {name} exceeds {key}, whose size is {size}");
            }
            self.live.insert(view.uid.clone(), (run, limits.into_iter().map(|(key, _)| key).collect()));
            self.peak = self.peak.max(self.live.len());
        }
        if view.phase == PodPhase::Running {
            match self.ran.insert((run, attempt.generation, name.clone()), view.uid.clone()) {
                Some(earlier) => assert_eq!(earlier, view.uid, "P2: {name} has run in two pods"),
                None => self.history.push((run, name.clone())),
            }
        }
    }

    pub fn reopened(&mut self, run: RunId) {
        self.finished.remove(&run);
    }

    pub fn passed_barrier(&mut self, db: &Db, run: RunId) {
        self.finished.insert(run);
        let is_live = self.live.values().any(|(of, _)| *of == run);
        assert!(
            !is_live || self.forced.contains(&run),
            "P1: run {run} has finished with a pod that can still run"
        );
        assert!(db.runs[&run].phase.is_terminal(), "P1: run {run} passed the barrier without a final phase");
        assert!(db.accounts.keys().all(|(of, _)| *of != run), "P1: run {run} has finished and holds permits");
        assert!(
            db.shards.values().all(|shard| shard.open.run != run || shard.sealed),
            "P1: a shard is unsealed"
        );

        let (nodes, summary) = (db.nodes(run), db.summary(run));
        let (mut pods, mut steps) = (Tally::default(), BTreeMap::<SiteId, Tally>::new());
        for node in &nodes {
            assert!(node.phase.is_terminal(), "P1: {} is {} in a finished workflow", node.name, node.phase);
            if node.pod().is_some() && !node.data.memo.as_ref().is_some_and(|memo| memo.hit) {
                pods.add(node.phase);
            }
            if let Some(site) = node.site.filter(|_| node.fanout().is_none() && node.role != Role::Attempt) {
                steps.entry(site).or_default().add(node.phase);
            }
        }
        assert_eq!(summary.nodes as usize, nodes.len(), "the summaries miscount the nodes");
        let started = |tally: Option<&Tally>| Phase::ALL.map(|phase| tally.map_or(0, |it| it.get(phase)));
        assert_eq!(started(Some(&summary.pods)), started(Some(&pods)), "they miscount the pods");
        for site in steps.keys().chain(summary.steps.keys()) {
            assert_eq!(started(summary.steps.get(site)), started(steps.get(site)), "they miscount {site:?}");
        }
        assert!(summary.waits.is_empty(), "a finished run waits for {:?}", summary.waits);
    }
}
