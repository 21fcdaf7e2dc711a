//! One visit to a name: what the object and the run's record call for, in the order that is safe.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use tiphys_cluster::{Kind, found};
use tiphys_engine::Program;
use tiphys_model::control::OpenRun;
use tiphys_model::{Halt, Phase, Run, RunId, ShardId, Time, labels};

use super::Name;
use super::admission::{self, Admission};
use super::agenda::{Next, Sighting};
use super::edits::Shown;
use super::object::{Workflow, marker};
use crate::decide::Order;
use crate::term::{Term, lock};
use crate::trouble::{Result, Trouble};
use crate::{chores, metrics};

/// Argo's message for a workflow that is terminated before it starts.
pub(super) const TERMINATED: &str = "Stopped with strategy 'Terminate'";

/// What saves the next visit some work. All of it can be lost.
#[derive(Default)]
pub(super) struct Memory {
    /// The newest that we know of. `Some(None)` once a read has found none.
    pub object: Option<Option<Workflow>>,
    /// For this run and generation: the program, or why the spec has none.
    pub program: Option<(RunId, u32, Result<Arc<Program>, String>)>,
    pub shown: Option<Shown>,
    /// Why the run cannot have its claims or its disruption budget yet.
    pub delay: Option<String>,
    /// When the status may be written again.
    pub next_write: Option<Instant>,
}

pub(super) struct Visit<'a> {
    pub term: &'a Term,
    pub name: &'a Name,
    pub memory: &'a mut Memory,
}

pub(super) async fn pay(
    term: &Term,
    name: &Name,
    memory: &mut Memory,
    sighting: Option<Sighting>,
    nudged: bool,
) -> Next {
    let began = Instant::now();
    match (sighting, &memory.object) {
        (Some(Sighting::Seen(seen)), Some(Some(known))) if !seen.is_newer_than(known) => {
            if !nudged && !known.is_completed() {
                return Next::Rest(memory.next_write.unwrap_or(began));
            }
        }
        (Some(Sighting::Seen(seen)), _) => memory.object = Some(Some(seen)),
        (Some(Sighting::Missed), _) => memory.object = None,
        (None, _) => {}
    }
    let result = Visit { term, name, memory }.reconcile().await;
    metrics::reconciled(began.elapsed());
    result.unwrap_or_else(|trouble| {
        use tiphys_cluster::Error::{Conflict, NotFound};
        if matches!(trouble, Trouble::Cluster(_) | Trouble::Store(tiphys_store::Error::Conflict)) {
            memory.object = None;
        }
        match trouble {
            // A client got there first, which is no trouble.
            Trouble::Cluster(Conflict(_)) => return Next::Again,
            Trouble::Cluster(NotFound(_)) | Trouble::Desk => {}
            _ => {
                tracing::info_span!("visit", workflow = %name).in_scope(|| term.complain("visiting", trouble))
            }
        }
        Next::Trouble
    })
}

impl Visit<'_> {
    async fn reconcile(&mut self) -> Result<Next> {
        let Name { namespace, name } = self.name;
        let runs = self.term.store.runs().current_named(namespace, name).await?;
        let object = self.object(&runs).await?;
        let (own, orphans): (Vec<_>, Vec<_>) =
            runs.into_iter().partition(|run| object.as_ref().is_some_and(|object| object.uid() == run.uid));
        for run in own.iter().chain(&orphans).filter(|run| !run.settled) {
            self.term.workflows.names.insert(run.id, self.name.clone());
        }
        let mut is_draining = false;
        for run in orphans {
            is_draining |= self.wind_up(run).await?;
        }
        // Before the object is judged: a retry that was cut short has left it looking new, or edited.
        if let Some(command) = self.term.store.commands().pending(namespace, name).await?.into_iter().next() {
            self.obey(command, object.as_ref()).await?;
            return Ok(Next::Again);
        }
        let run = match (own.into_iter().next(), &object) {
            (None, Some(object)) => self.admit(object).await?,
            (run, _) => run,
        };
        match run.zip(object) {
            Some((run, object)) if run.phase.is_terminal() => self.tend_finished(run, object).await,
            Some((run, object)) if run.phase == Phase::Pending => self.tend_queued(run, object).await,
            Some((run, object)) => self.tend_running(run, object).await,
            None if is_draining => Ok(Next::Rest(Instant::now() + super::publish::INTERVAL)),
            None => Ok(Next::Forget),
        }
    }

    /// Only a fresh read may say that a run's object is gone, since that terminates the run.
    async fn object(&mut self, runs: &[Run]) -> Result<Option<Workflow>> {
        if let Some(known) = &self.memory.object {
            let is_bound = |run: &Run| known.as_ref().is_some_and(|object| object.uid() == run.uid);
            if runs.iter().all(|run| !run.object_exists || is_bound(run)) {
                return Ok(known.clone());
            }
        }
        let read = self.term.objects.get(Kind::Workflow, &self.name.namespace, &self.name.name).await;
        Ok(self.memory.object.insert(found(read)?.map(Workflow::from)).clone())
    }

    /// For a run whose object is gone. Returns whether it is still draining.
    async fn wind_up(&mut self, mut run: Run) -> Result<bool> {
        if run.phase == Phase::Pending {
            self.term.leader.runs().end_unstarted(run.id, Phase::Failed, TERMINATED, Time::now()).await?;
            run.phase = Phase::Failed;
        } else if run.phase == Phase::Running {
            self.steer(&run, Some(Halt::Terminate), false).await?;
        }
        if run.object_exists {
            self.term.leader.runs().archive(&run).await?;
        }
        if run.phase.is_terminal() && !run.settled {
            self.term.workflows.release(|queue| queue.leave(run.id));
            self.term.leader.runs().settle(&run, &run.labels).await?;
            self.term.workflows.retire(&run);
        }
        Ok(!run.phase.is_terminal())
    }

    /// Gives a new object its run, unless it is not ours to run.
    async fn admit(&mut self, object: &Workflow) -> Result<Option<Run>> {
        let database = &self.term.store.identity().database;
        let is_anothers = object.marked_by().is_some_and(|marked| marked != database);
        let has_started = !matches!(object.phase(), "" | "Pending") || object.marked_by().is_some();
        if object.is_deleting() || object.is_completed() || has_started && !object.looks_retried() {
            if object.is_tracked() && !is_anothers && (object.is_deleting() || object.is_completed()) {
                self.patch(object, json!({"metadata": {"finalizers": object.finalizers_if_tracked(false)}}))
                    .await?;
            } else if !object.is_completed() && !object.is_deleting() {
                tracing::warn!(workflow = %self.name, "another controller or database started it: leaving it alone");
                metrics::left_alone();
            }
            return Ok(None);
        }
        let Admission { mut run, spec, program } = admission::examine(self.term, object).await?;
        run.id = self.term.leader.runs().admit(&run, &spec).await?;
        tracing::info!(workflow = %self.name, run = %run.id, refusal = run.message, "admitted");
        self.term.workflows.names.insert(run.id, self.name.clone());
        let program = program.map(|mut program| {
            program.run = run.id;
            Arc::new(program)
        });
        *self.memory = Memory {
            object: self.memory.object.take(),
            program: Some((run.id, run.generation, program.ok_or_else(|| run.message.clone()))),
            ..Memory::default()
        };
        Ok(Some(run))
    }

    async fn tend_queued(&mut self, mut run: Run, object: Workflow) -> Result<Next> {
        if object.halt() >= Some(Halt::Terminate) {
            return self.end_unstarted(&run, Phase::Failed, TERMINATED).await;
        }
        let program = match self.program(&run).await? {
            Ok(program) => program,
            Err(message) => return self.end_unstarted(&run, Phase::Failed, &message).await,
        };
        if !self.term.workflows.has_turn(&run) {
            return self.publish(&run, &object).await;
        }
        // This write puts our finalizer on before there can be a pod, and its guard proves that the
        // `shutdown` and `suspend` that we go by are current. A short run needs only one more.
        (run.phase, run.started_at) = (Phase::Running, Some(Time::now()));
        let next = self.publish(&run, &object).await?;
        let prepared = chores::before_start(self.term, &run, &program).await;
        self.memory.delay = prepared.as_ref().err().map(ToString::to_string);
        if let Some(message) = prepared? {
            return self.end_unstarted(&run, Phase::Error, &message).await;
        }
        self.term.desk.order(self.start_order(&run, &object, &program).await?).await?;
        Ok(next)
    }

    async fn start_order(&self, run: &Run, object: &Workflow, program: &Program) -> Result<Order> {
        let open = OpenRun {
            id: run.id,
            root: ShardId::default(),
            priority: run.priority,
            created_at: run.created_at,
            shard_size: program.spec.settings.shard_size,
            halt: object.halt(),
            paused: object.is_suspended(),
        };
        let Some(root) = run.root else {
            let head = Box::new(tiphys_engine::root_head(program, Time::now()));
            return Ok(Order::Start { run: open, head, weight: program.plan[program.plan.entry].weight });
        };
        let lost = || tiphys_store::Error::Data(format!("run {} has lost its root shard", run.id));
        let root = self.term.store.open_shards().get(root).await?.ok_or_else(lost)?;
        Ok(Order::Reopen { run: open, root, order: run.reopen.clone().unwrap_or_default() })
    }

    async fn tend_running(&mut self, run: Run, object: Workflow) -> Result<Next> {
        // A run that is being deleted must drain, paused or not.
        self.steer(&run, object.halt(), object.is_suspended() && !object.is_deleting()).await?;
        self.take_in_edits(&run, &object).await?;
        self.publish(&run, &object).await
    }

    /// The halt goes first, so that a run that is resumed and stopped at once starts nothing in between.
    async fn steer(&self, run: &Run, halt: Option<Halt>, paused: bool) -> Result<()> {
        if let Some(halt) = halt.filter(|_| halt > run.halt) {
            self.term.desk.order(Order::Halt { run: run.id, halt, command: None }).await?;
        }
        if paused != run.paused {
            self.term.desk.order(Order::Pause { run: run.id, paused }).await?;
        }
        Ok(())
    }

    async fn tend_finished(&mut self, run: Run, object: Workflow) -> Result<Next> {
        self.term.workflows.release(|queue| queue.leave(run.id));
        if object.looks_retried() && self.shows(&object, &run) && !object.is_deleting() {
            self.take_in_retry(&run, &object).await?;
            return Ok(Next::Again);
        }
        if !run.settled || object.is_tracked() || !object.is_completed() {
            self.publish(&run, &object).await?;
        }
        if !run.settled {
            let written = self.memory.object.clone().flatten().unwrap_or(object);
            self.term.leader.runs().settle(&run, &written.labels()).await?;
            self.term.workflows.retire(&run);
            tracing::info!(workflow = %self.name, run = %run.id, phase = %run.phase, "finished");
        }
        Ok(Next::Forget)
    }

    pub async fn end_unstarted(&self, run: &Run, phase: Phase, message: &str) -> Result<Next> {
        self.term.leader.runs().end_unstarted(run.id, phase, message, Time::now()).await?;
        Ok(Next::Again)
    }

    /// Whether the object's status was written for this generation of this run.
    pub fn shows(&self, object: &Workflow, run: &Run) -> bool {
        object.annotation(labels::RUN) == Some(&marker(&self.term.store.identity().database, run))
    }

    /// The run's program, or why its spec has none.
    pub async fn program(&mut self, run: &Run) -> Result<Result<Arc<Program>, String>> {
        if let Some((id, generation, program)) = &self.memory.program
            && (*id, *generation) == (run.id, run.generation)
        {
            return Ok(program.clone());
        }
        let program = match self.term.store.records().run_spec(run.id).await {
            Ok(spec) => admission::compile(run.id, spec.unwrap_or_default()).map(Arc::new),
            Err(error @ tiphys_store::Error::Data(_)) => Err(format!("invalid spec: {error}")),
            Err(error) => return Err(error.into()),
        };
        self.memory.program = Some((run.id, run.generation, program.clone()));
        Ok(program)
    }

    /// A merge patch that lands only on the very version that was read.
    pub async fn patch(&mut self, object: &Workflow, patch: Value) -> Result<Workflow> {
        let (patch, Name { namespace, name }) = (self.guarded(object, patch), &self.name);
        let result = self.term.objects.patch(Kind::Workflow, namespace, name, &patch).await;
        self.note_write(result)
    }

    /// The same, with each field set as a whole.
    pub async fn set_fields(&mut self, object: &Workflow, fields: Value) -> Result<Workflow> {
        let (fields, Name { namespace, name }) = (self.guarded(object, fields), &self.name);
        let result = self.term.objects.set_fields(Kind::Workflow, namespace, name, &fields).await;
        self.note_write(result)
    }

    fn guarded(&self, object: &Workflow, mut change: Value) -> Value {
        change["metadata"]["resourceVersion"] = object.version().into();
        // They double the object's size, and the API server's work for each write.
        change["metadata"]["managedFields"] = json!([{}]);
        lock(&self.term.workflows.agenda).spend();
        change
    }

    fn note_write(&mut self, result: Result<Value, tiphys_cluster::Error>) -> Result<Workflow> {
        metrics::status_written(result.as_ref().err());
        let written = Workflow::from(result?);
        self.memory.object = Some(Some(written.clone()));
        Ok(written)
    }
}
