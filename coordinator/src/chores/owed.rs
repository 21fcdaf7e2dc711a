//! The clean-up that finished runs are owed: writing it down, and working it off.
//!
//! Each kind of chore has its own task, so that a slow artifact repository holds up no TTL. Every chore
//! is safe to repeat. A panic costs one run its clean-up: it would come back in every leader's term.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tiphys_engine::Program;
use tiphys_model::{Run, RunSpec, Time};
use tiphys_store::Chore;
use tokio::time::sleep;

use super::{artifacts, fixtures, metrics, ttl};
use crate::term::Term;
use crate::trouble::{Result, Trouble};

/// Each poll reads an index that is nearly always empty.
pub(super) const POLL: Duration = Duration::from_secs(1);
const BATCH: usize = 100;
const AT_ONCE: usize = 4;
/// After trouble that time may cure, which is never given up on.
const TROUBLE_PAUSE: Duration = Duration::from_secs(3);
/// With pauses that double up to an hour, that is most of a day for somebody to put things right.
const MOST_FAILURES: u32 = 30;
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// How a try at a chore went.
pub(super) enum Progress {
    Done,
    NotBefore(Time),
    /// For this reason, which the workflow's owner may read.
    Failed(String),
    /// The same, and another try would be no use.
    Hopeless(String),
}

pub(super) async fn plan(term: Arc<Term>) {
    loop {
        match plan_some(&term).await {
            Ok(BATCH) => continue,
            Ok(_) => {}
            Err(trouble) => term.complain("planning clean-up", trouble),
        }
        sleep(POLL).await;
    }
}

async fn plan_some(term: &Term) -> Result<usize> {
    let runs = term.store.chores().unplanned_runs(BATCH).await?;
    for run in &runs {
        let spec = spec(term, run).await?;
        let chores = catch_unwind(AssertUnwindSafe(|| owed(run, spec))).unwrap_or_default();
        match term.leader.chores().plan(run, &chores).await {
            Err(tiphys_store::Error::Conflict) => {}
            planned => planned?,
        }
    }
    Ok(runs.len())
}

/// A spec that cannot be read asks for nothing.
pub(super) async fn spec(term: &Term, run: &Run) -> Result<RunSpec> {
    match term.store.records().run_spec(run.id).await {
        Err(tiphys_store::Error::Data(_)) => Ok(RunSpec::default()),
        spec => Ok(spec?.unwrap_or_default()),
    }
}

fn owed(run: &Run, spec: RunSpec) -> Vec<(Chore, Time)> {
    let finished_at = run.finished_at.unwrap_or_default();
    let program = Program::new(run.id, spec.clone()).ok();
    let strategy = match &program {
        Some(program) => &program.plan.spec["ttlStrategy"],
        None => ttl::of_invalid(&spec.source),
    };
    let expiry = ttl::expiry(strategy, run).filter(|_| run.object_exists);
    let mut chores = Vec::from_iter(expiry.map(|at| (Chore::Expire, at)));
    if let Some(program) = &program {
        let release = fixtures::has_any(program).then_some(Chore::Release);
        chores.extend(
            release.into_iter().chain(artifacts::chores(&program.plan)).map(|chore| (chore, finished_at)),
        );
    }
    chores
}

pub(super) async fn work_off(term: Arc<Term>, chore: Chore) {
    let term = &term;
    loop {
        let due = term.store.chores().due(chore, Time::now(), BATCH).await.unwrap_or_else(|error| {
            term.complain("looking for clean-up", error);
            Vec::new()
        });
        let is_full = due.len() == BATCH;
        let tries = due.into_iter().map(|(run, failures)| attempt(term, chore, run, failures));
        let results: Vec<_> = futures::stream::iter(tries).buffer_unordered(AT_ONCE).collect().await;
        match results.into_iter().find_map(Result::err) {
            None if is_full => continue,
            None => {}
            Some(trouble) => term.complain("recording clean-up", trouble),
        }
        sleep(POLL).await;
    }
}

async fn attempt(term: &Term, chore: Chore, run: Run, failures: u32) -> Result<()> {
    let performed = AssertUnwindSafe(perform(term, chore, &run)).catch_unwind().await;
    let performed = performed.unwrap_or_else(|_| Ok(Progress::Hopeless("an internal error".into())));
    let progress = performed.unwrap_or_else(|trouble| match trouble {
        Trouble::Cluster(tiphys_cluster::Error::Rejected(cause)) => Progress::Failed(cause),
        Trouble::Store(tiphys_store::Error::Data(cause)) => Progress::Hopeless(cause),
        Trouble::Cluster(tiphys_cluster::Error::Conflict(_)) => Progress::NotBefore(Time::now() + POLL),
        trouble => {
            term.complain("cleaning up", trouble);
            Progress::NotBefore(Time::now() + TROUBLE_PAUSE)
        }
    });
    let report = |outlook: &str, cause: &str| {
        let (namespace, workflow, chore) = (&run.namespace, &run.name, chore.as_str());
        tracing::warn!(namespace, workflow, chore, cause, outlook, "clean-up has failed");
    };
    let reason = match chore {
        Chore::Release | Chore::Expire => "CleanupFailed",
        Chore::CompletionArtifacts | Chore::DeletionArtifacts => "ArtifactGCFailed",
    };
    let (result, again) = match progress {
        Progress::Done => ("done", None),
        Progress::NotBefore(time) => ("postponed", Some((time, failures))),
        Progress::Failed(cause) if failures < MOST_FAILURES => {
            report("will try again", &cause);
            if failures == 0 {
                term.chores.events.warn(&run, reason, format!("Will try again: {cause}"));
            }
            ("failed", Some((Time::now() + (POLL * (1 << failures)).min(LONGEST_PAUSE), failures + 1)))
        }
        Progress::Failed(cause) | Progress::Hopeless(cause) => {
            report("giving up", &cause);
            term.chores.events.warn(&run, reason, format!("Giving up: {cause}"));
            ("abandoned", None)
        }
    };
    metrics::chore(chore, result);
    match again {
        Some((time, failures)) => Ok(term.leader.chores().postpone(&run, chore, time, failures).await?),
        None => Ok(term.leader.chores().finish(&run, chore).await?),
    }
}

async fn perform(term: &Term, chore: Chore, run: &Run) -> Result<Progress> {
    let spec = spec(term, run).await?;
    if spec.generation != run.generation {
        return Ok(Progress::Done);
    }
    if chore == Chore::Expire {
        return ttl::expire(term, run, &spec.source).await;
    }
    let Ok(program) = Program::new(run.id, spec) else {
        return Ok(Progress::Hopeless("the workflow's spec is no longer valid".into()));
    };
    match chore {
        Chore::Release => fixtures::release(term, run, &program).await.map(|()| Progress::Done),
        _ => artifacts::collect(term, run, &program, chore).await,
    }
}
