//! The rules of single features. They hold whatever the timing, so they also judge the runs that have no
//! undisturbed run to be compared with.

mod calls;
mod daemons;
mod deadlines;
mod fail_fast;
mod hosts;
mod record;

use std::collections::BTreeSet;
use std::sync::Arc;

use tiphys_engine::Program;
use tiphys_model::{Commit, Path, Time};

use self::daemons::Daemons;
use self::deadlines::Deadlines;
use self::fail_fast::FailFast;
use self::record::{Moment, Record};
use crate::cluster::Pod;
use crate::database::Database;

macro_rules! features {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Something that has really happened in a run, so that a rule about it was put to the test.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Feature {
            $($(#[$doc])* $name,)*
        }

        impl Feature {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

features! {
    DaemonInSteps,
    DaemonInDag,
    DaemonRetried,
    SuspendTimed,
    SuspendResumed,
    MemoSaved,
    MemoHit,
    TimeoutPassed,
    PendingTimeoutPassed,
    PodDeadlinePassed,
    WorkflowDeadlinePassed,
    BudgetKept,
    /// By a loop that is cut into shards.
    BudgetSpentInShards,
    /// By an item of a loop that is cut into shards.
    FailFastInShards,
    HookOnRunning,
    HookOnEnd,
    ContainerSet,
    UnstartableMember,
    /// A retried pod had a host to avoid.
    PodAvoidsHost,
    /// So had an item of a retried Steps or DAG, in a loop that is cut into shards.
    ShardedItemAvoidsHost,
}

type Seen = BTreeSet<Feature>;

/// Of one run.
pub struct FeatureChecker {
    record: Record,
    daemons: Daemons,
    deadlines: Deadlines,
    fail_fast: FailFast,
    seen: Seen,
}

impl FeatureChecker {
    pub fn new(program: Arc<Program>) -> Self {
        let (daemons, deadlines, fail_fast, seen) = Default::default();
        Self { record: Record::new(program), daemons, deadlines, fail_fast, seen }
    }

    pub fn seen(&self) -> impl Iterator<Item = Feature> {
        self.seen.iter().copied()
    }

    /// It may have brought an edited spec.
    pub fn saw_retry(&mut self, program: Arc<Program>) {
        self.record.program = program;
        (self.daemons, self.deadlines, self.fail_fast) = Default::default();
    }

    pub fn saw_resume(&mut self, path: &Path) {
        self.record.note_resume(path);
    }

    pub fn saw_pod(&mut self, pod: &Pod, path: &Path, can_run: bool) {
        let is_new = self.record.note_pod(pod, path, can_run);
        let Self { record, seen, .. } = self;
        if !can_run {
            return;
        }
        let node = record.node(path).expect("P2: a pod can run only once its node is stored");
        if is_new {
            self.daemons.check_start(record, node, seen);
            hosts::check(record, node, pod, seen);
            deadlines::check_manifest(record, node, pod);
        }
        if pod.view.deletion.is_some() {
            self.daemons.check_kill(record, node, seen);
        }
    }

    pub fn saw_commit(&mut self, now: Time, recovered_at: Time, database: &Database, commit: &Commit) {
        let changes = self.record.apply(commit);
        let Self { record, seen, .. } = self;
        let moment = Moment { now, recovered_at, shard: commit.shard };
        for change in &changes {
            self.fail_fast.check_start(record, change, moment);
            self.deadlines.check(record, change, moment, seen);
            calls::check_end(record, change, seen);
            calls::check_memo(database, change, seen);
        }
        // Within one commit, a start may have come before the failure.
        for change in &changes {
            self.fail_fast.note_failure(record, change, moment, seen);
        }
    }

    pub fn saw_barrier(&mut self) {
        for node in self.record.under(&Path::root()) {
            calls::check_hooks(&self.record, node, &mut self.seen);
            fail_fast::check_budget(&self.record, node, &mut self.seen);
        }
    }
}
