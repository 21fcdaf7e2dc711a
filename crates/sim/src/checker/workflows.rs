//! P1 as a user sees it, on the Workflow object, and that nothing halts a run but its own user.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_coordinator::decide::lifecycle::Workflow;
use tiphys_model::{Halt, Phase, Run, labels};

use crate::objects::{Objects, WorkflowWrite};
use crate::runs::Runs;

#[derive(Default)]
pub struct WorkflowChecker {
    /// The UIDs of the objects whose finalizer a user has taken off.
    forced: BTreeSet<String>,
    /// By UID: the strongest halt that the object has asked for since it was last reset for a retry.
    asked: BTreeMap<String, Halt>,
    /// By UID and generation: the final phase that the object has shown.
    shown: BTreeMap<(String, u32), Phase>,
}

fn final_phase(object: &Workflow) -> Option<Phase> {
    Phase::parse(object.phase()).filter(|phase| phase.is_terminal())
}

impl WorkflowChecker {
    pub fn saw_force_delete(&mut self, uid: &str) {
        self.forced.insert(uid.into());
    }

    pub fn saw_write(&mut self, runs: &Runs, WorkflowWrite { object, is_gone }: &WorkflowWrite) {
        let (name, uid) = (object.name(), object.uid());
        let run = runs.by_uid(uid);
        match if *is_gone { Some(Halt::Terminate) } else { object.halt() } {
            Some(halt) => {
                _ = self.asked.entry(uid.into()).and_modify(|it| *it = halt.max(*it)).or_insert(halt)
            }
            // Only a retry takes a `shutdown` away, and only from a run that has finished.
            None => _ = self.asked.remove(uid),
        }
        if object.marked_by().is_none() {
            assert!(object.phase().is_empty(), "P1: {name} shows the status of another object");
            return;
        }
        let marker = object.annotation(labels::RUN).and_then(|marker| marker.rsplit('/').next());
        let generation: u32 = marker.and_then(|text| text.parse().ok()).expect("a marker has a generation");
        if let Some(phase) = final_phase(object) {
            let first = *self.shown.entry((uid.into(), generation)).or_insert(phase);
            assert_eq!(first, phase, "P1: {name} has had two final phases");
            let is_true = |run: &Run| run.phase == phase || run.generation > generation;
            assert!(run.is_some_and(is_true), "P1: {name} is {phase} before the barrier");
        } else if !object.phase().is_empty() && object.label(labels::COMPLETED).is_some() {
            // Without that label, it is a client that has written the phase.
            let earlier = self.shown.get(&(uid.into(), generation));
            assert!(earlier.is_none(), "P1: {name} is {} again with no retry", object.phase());
        }
    }

    /// For a run that has a pod which can run.
    pub fn check_live(&self, objects: &Objects, run: &Run) {
        if self.forced.contains(&run.uid) {
            return;
        }
        let name = &run.name;
        let object =
            objects.by_uid(&run.uid).unwrap_or_else(|| panic!("P1: {name} is gone, and a pod can run"));
        assert!(object.is_tracked(), "P1: {name} has no finalizer, and a pod can run");
        assert!(final_phase(object).is_none(), "P1: {name} is {}, and a pod can run", object.phase());
    }

    /// For a run that the leader has just halted or ended unstarted.
    pub fn check_halt(&self, run: &Run, halt: Halt) {
        let asked = self.asked.get(&run.uid).copied();
        assert!(Some(halt) <= asked, "P3: {} got {halt:?}, and its object asks for {asked:?}", run.name);
    }
}

/// What the leader has yet to do, if anything. In the end there must be nothing.
pub fn unfinished_work(runs: &Runs, objects: &Objects) -> Option<String> {
    let of_run = |run: &Run| {
        let problem = match objects.by_uid(&run.uid) {
            _ if !run.settled => "is not settled",
            None if run.object_exists => "is not archived",
            Some(_) if !run.object_exists => "is archived beside its object",
            Some(object) if object.phase() != run.phase.as_str() => "is not what its object shows",
            _ => return None,
        };
        Some(format!("run {} of {} is {} and {problem}", run.id, run.name, run.phase))
    };
    let held = objects.workflows().find(|object| object.needs_reconciling());
    (runs.unanswered().next().map(|pending| format!("{:?} has no answer", pending.command)))
        .or_else(|| runs.all().find_map(of_run))
        .or_else(|| held.map(|object| format!("{} is not completed, or has our finalizer", object.name())))
}
