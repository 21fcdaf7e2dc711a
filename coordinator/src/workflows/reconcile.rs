//! The shell around [`Lifecycle`]: it takes names from the work queue, and performs the actions that they call for.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::try_join_all;
use serde_json::Value;
use tiphys_cluster::{Kind, Objects, found};
use tiphys_engine::{Program, view};
use tiphys_model::{Phase, Picture, Run, Time};
use tiphys_store::{Leader, PendingCommand, Retried, Store};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::decide::lifecycle::{
    Action, Cache, Controller, Failure, Lifecycle, Manifest, NextGeneration, Pending, Prepared, Reconciled,
    Reply, Requeue, Resolution, RunStart, StatusWrite, Step, Survey, Workflow, adopt, resolve,
};
use crate::decide::{Urgency, WorkItem};
use crate::estimates::Estimates;
use crate::events::Events;
use crate::mail::MailboxHandle;
use crate::name::Name;
use crate::objects::text;
use crate::queues::Queues;
use crate::run_stats::RunStats;
use crate::traces::Traces;
use crate::trouble::{Reporter, Result, Trouble};
use crate::{claims, cron, metrics, plugins, template_changes};

/// Names at once. They mostly wait, on the API server or on one of the database's few connections.
const AT_ONCE: usize = 32;
/// The memory of all the reconciliations that hold every row of a run, in rows. A row takes about 2 KiB.
const SURVEYED_ROWS: usize = Picture::MOST_ROWS;
/// So many nodes may go in the object uncompressed, and then each takes ten times as much until it is written.
const PLAIN_ROWS: usize = 2000;

pub(crate) struct Reconciler {
    pub controller: watch::Receiver<Arc<Controller>>,
    pub store: Store,
    pub leader: Leader,
    pub objects: Arc<dyn Objects>,
    pub mailbox: Arc<MailboxHandle>,
    pub queues: Arc<Queues>,
    pub run_stats: Arc<RunStats>,
    pub estimates: Arc<Estimates>,
    /// `None` if none are sent.
    pub events: Option<Arc<Events>>,
    pub traces: Option<Traces>,
    pub reporter: Reporter,
}

impl Reconciler {
    pub async fn serve(self: Arc<Self>) {
        let (mut tasks, rows) = (JoinSet::new(), Arc::new(Semaphore::new(SURVEYED_ROWS)));
        loop {
            let mut alarm = None;
            while tasks.len() < AT_ONCE {
                // Crons and progress leave half the room free, so that what is urgent never queues behind them.
                let least = if tasks.len() < AT_ONCE / 2 { Urgency::Progress } else { Urgency::Change };
                match self.queues.take(least) {
                    Ok(item) => drop(tasks.spawn(self.clone().work_on(item, rows.clone()))),
                    Err(later) => {
                        alarm = later;
                        break;
                    }
                }
            }
            tokio::select! {
                () = self.queues.work_added() => {}
                Some(_) = tasks.join_next() => {}
                () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now).into()), if alarm.is_some() => {}
            }
        }
    }

    /// A panic costs one workflow a delay, and the others nothing.
    async fn work_on(self: Arc<Self>, item: WorkItem, rows: Arc<Semaphore>) {
        let WorkItem { name, urgency, trigger, cache } = item;
        let lifecycle = Lifecycle::new(self.controller(), name.clone(), cache, trigger, Time::now());
        let span = tracing::info_span!("reconcile", workflow = %name);
        let reconciled =
            AssertUnwindSafe(self.reconcile(&name, lifecycle, &rows).instrument(span)).catch_unwind();
        let reconciled = reconciled.await.unwrap_or_else(|_| {
            tracing::error!(workflow = %name, "reconciling has panicked");
            Reconciled { cache: Cache::default(), requeue: Requeue::Backoff, start: RunStart::Unknown }
        });
        self.queues.finish(&name, urgency, reconciled);
    }

    async fn reconcile(&self, name: &Name, mut lifecycle: Lifecycle, rows: &Semaphore) -> Reconciled {
        let (mut began, mut share) = (None, None);
        loop {
            match lifecycle.step(Time::now()) {
                Step::Act(action) => {
                    began.get_or_insert_with(Instant::now);
                    if let (Action::Survey(survey), None) = (&action, &share) {
                        let nodes = survey.picture().summary.nodes as usize;
                        let weight = (nodes + 10 * nodes.min(PLAIN_ROWS)).clamp(PLAIN_ROWS, SURVEYED_ROWS);
                        share = rows.acquire_many(weight as u32).await.ok();
                    }
                    let result = self.perform(name, &action).await.map_err(|trouble| self.failure(trouble));
                    lifecycle.handle(action, result, Time::now());
                }
                Step::Done(requeue) => {
                    began.iter().for_each(|began| metrics::reconciled(began.elapsed()));
                    return lifecycle.finish(requeue);
                }
            }
        }
    }

    async fn perform(&self, key: &Name, action: &Action) -> Result<Reply> {
        let (Self { store, leader, objects, queues, .. }, Name { namespace, name }) = (self, key);
        match action {
            Action::ReadRuns => {
                let runs = store.runs().current_named(namespace, name).await?;
                runs.iter().filter(|run| !run.settled).for_each(|run| queues.remember(run.id, key));
                return Ok(Reply::Runs(runs));
            }
            Action::ReadObject => {
                let object = found(objects.get(Kind::Workflow, namespace, name).await)?;
                return Ok(Reply::Object(object.map(Workflow::from)));
            }
            Action::ReadCommand => return self.read_command(key).await,
            Action::ReadSpec { run, .. } => {
                return Ok(Reply::Spec(match store.records().run_spec(*run).await {
                    Err(error @ tiphys_store::Error::Data(_)) => Err(error.to_string()),
                    spec => Ok(spec?.unwrap_or_default().into()),
                }));
            }
            Action::ReadPicture(run) => return self.read_picture(run).await,
            Action::Survey(survey) => return self.survey(survey.clone()).await,
            Action::ReadSuspended(run) => {
                return Ok(Reply::Nodes(store.pictures().suspended(*run, Picture::MOST_ROWS).await?));
            }
            Action::ReadNode(run, path) => {
                return Ok(Reply::Nodes(Vec::from_iter(store.pictures().locate(*run, path).await?)));
            }
            Action::ReadRoot(root) => {
                let lost = || tiphys_store::Error::Data(format!("the run has lost its root shard, {root}"));
                return Ok(Reply::Root(store.open_shards().get(*root).await?.ok_or_else(lost)?));
            }
            Action::ReadOriginal(uid) => {
                let Some(run) = store.runs().by_uid(uid).await? else { return Ok(Reply::Original(None)) };
                let spec = match store.records().run_spec(run.id).await {
                    Err(tiphys_store::Error::Data(_)) => None,
                    spec => spec?,
                };
                return Ok(Reply::Original(Some((run, spec).into())));
            }
            Action::CopyOriginal(run, origin) => {
                return Ok(Reply::Copied(match leader.runs().copy_some(run, *origin, adopt).await {
                    Err(tiphys_store::Error::Data(cause)) => Err(cause),
                    is_whole => Ok(is_whole?),
                }));
            }
            Action::Resolve(manifest) => return self.resolve(manifest).await,
            Action::JoinQueue(ticket) => return Ok(Reply::Turn(queues.join_start_queue(ticket.clone()))),
            Action::Admit { run, spec } => {
                let id = leader.runs().admit(run, spec).await?;
                tracing::info!(run = %id, refusal = run.message, "admitted");
                queues.remember(id, key);
                return Ok(Reply::Admitted(id));
            }
            Action::Prepare { run, program } => return Ok(Reply::Prepared(self.prepare(run, program).await)),
            Action::WriteStatus(write) => return self.write_status(key, write).await,
            Action::PatchObject(patch) => {
                let patched = objects.patch(Kind::Workflow, namespace, name, patch);
                return Ok(Reply::Written(self.counted(patched).await?));
            }
            Action::CreateObject(object) => {
                return Ok(Reply::Written(objects.create(Kind::Workflow, namespace, object).await?.into()));
            }

            Action::LeaveQueue(run) => queues.change_start_queue(|queue| queue.leave(*run)),
            Action::WarnOfForeign => {
                tracing::warn!("another controller or database started it: leaving it alone");
                metrics::left_alone();
            }
            Action::Send(instruction) => self.mailbox.send((**instruction).clone()).await?,
            Action::SendEdits(edits) => {
                try_join_all(edits.iter().map(|edit| self.mailbox.send(edit.clone()))).await?;
            }
            Action::EndUnstarted { run, phase, message, at } => {
                leader.runs().end_unstarted(*run, *phase, message, *at).await?;
            }
            Action::Retry(next) => {
                let NextGeneration { run, uid, spec, reopen, command, refusal } = &**next;
                let refusal = refusal.as_ref().map(|((phase, message), at)| (*phase, message.as_str(), *at));
                leader.runs().retry(Retried { run, uid, spec, reopen, command: *command, refusal }).await?;
                tracing::info!(run = %run.id, generation = spec.generation, "retrying");
            }
            Action::Archive(run) => leader.runs().archive(run).await?,
            Action::Settle { run, labels } => {
                leader.runs().settle(run, labels).await?;
                queues.forget(run.id);
                self.run_stats.finish(run);
                self.traces.iter().for_each(|traces| traces.handle_finished(run));
                tracing::info!(run = %run.id, phase = %run.phase, "finished");
            }
            Action::Answer(command, outcome) => leader.commands().answer(*command, outcome).await?,
        }
        Ok(Reply::Done)
    }

    fn controller(&self) -> Arc<Controller> {
        self.controller.borrow().clone()
    }

    fn failure(&self, trouble: Trouble) -> Failure {
        use tiphys_cluster::Error::{Conflict, InDoubt, NotFound, Rejected};
        // A client got there first, or the mailbox's own task has told of it.
        if !matches!(trouble, Trouble::Cluster(Conflict(_) | NotFound(_)) | Trouble::Mailbox) {
            self.reporter.report("reconciling", trouble.clone());
        }
        match trouble {
            Trouble::Cluster(Conflict(_)) => Failure::ObjectChanged,
            Trouble::Cluster(Rejected(cause)) => Failure::Rejected(cause),
            Trouble::Cluster(NotFound(cause)) => Failure::NotFound(cause),
            Trouble::Cluster(InDoubt(_)) => Failure::InDoubt,
            Trouble::Cluster(_) => Failure::Unavailable,
            Trouble::Store(tiphys_store::Error::Conflict) => Failure::RunChanged,
            Trouble::Store(_) | Trouble::ArgoDatabase(_) | Trouble::Mailbox => Failure::Database,
        }
    }

    async fn read_command(&self, name: &Name) -> Result<Reply> {
        let pending = self.store.commands().pending(&name.namespace, &name.name).await?;
        let Some(PendingCommand { id, run, generation, command }) = pending.into_iter().next() else {
            return Ok(Reply::Command(None));
        };
        let run = self.store.runs().get(run).await?;
        Ok(Reply::Command(Some(Pending { id, command, generation, run }.into())))
    }

    async fn read_picture(&self, run: &Run) -> Result<Reply> {
        let began = Instant::now();
        let stored = match run.root {
            Some(_) => self.store.pictures().get(run.id, view::STATUS_ROWS).await,
            None => Ok(None),
        };
        let mut picture = match stored {
            Err(error @ tiphys_store::Error::Data(_)) => {
                tracing::error!(%error, "showing the run without its nodes");
                Picture::default()
            }
            stored => stored?.unwrap_or_default(),
        };
        let took = began.elapsed();
        // The barrier may have passed since `run` was read. The next reconciliation will show that, and settle it.
        picture.run = Run { halt: picture.run.halt, ..run.clone() };
        for standing in &mut picture.contended {
            standing.size = standing.size.or_else(|| self.mailbox.size_of(&standing.lock));
        }
        if !run.settled {
            self.run_stats.update(&picture);
        }
        if let Err(error) = self.store.progress().sample(&picture, Time::now()).await {
            tracing::debug!(%error, "a throughput sample is lost");
        }
        Ok(Reply::Picture { picture: picture.into(), took })
    }

    async fn survey(&self, survey: Arc<Survey>) -> Result<Reply> {
        let rows = match self.store.pictures().all_rows(survey.picture().run.id, Survey::ROW_BYTES).await {
            Err(tiphys_store::Error::Data(_)) => None,
            rows => rows?,
        };
        let answered = tokio::task::spawn_blocking(move || survey.answer(rows.as_deref())).await;
        Ok(answered.expect("a survey does not panic"))
    }

    async fn resolve(&self, manifest: &Manifest) -> Result<Reply> {
        let secret = [(); 2].map(|()| uuid::Uuid::new_v4().simple().to_string()).concat();
        let mut resolution = resolve(manifest.clone(), secret);
        loop {
            let lookup = match resolution {
                Resolution::Needs(lookup) => lookup,
                Resolution::Done(mut resolved) => {
                    plugins::find(&*self.objects, &self.controller().configuration, &mut resolved).await?;
                    return Ok(Reply::Resolved(resolved));
                }
            };
            let object = self.objects.get(lookup.wanted.kind.into(), &lookup.namespace, &lookup.wanted.name);
            let object = found(object.await)?;
            resolution = lookup.resume(object);
        }
    }

    async fn prepare(&self, run: &Run, program: &Program) -> Prepared {
        self.estimates.ask(run);
        let mut refusal = cron::repeats_a_tick(&self.store, self.leader.epoch(), run, program).await;
        if let Ok(None) = refusal {
            let restrictions = self.controller().configuration.restrictions.clone();
            refusal = template_changes::refusal(&*self.objects, &restrictions, &program.spec.source).await;
        }
        if let Ok(None) = refusal {
            refusal = claims::provide(&*self.objects, run, program).await;
        }
        match refusal {
            Ok(None) => Prepared::Ready,
            Ok(Some(message)) => Prepared::Refused(message),
            Err(trouble) => {
                self.reporter.report("preparing a run's start", trouble.clone());
                Prepared::Delayed(trouble.to_string())
            }
        }
    }

    async fn write_status(&self, name: &Name, write: &StatusWrite) -> Result<Reply> {
        let StatusWrite { fields, before, picture, .. } = write;
        let written = self.objects.set_fields(Kind::Workflow, &name.namespace, &name.name, fields);
        let written = self.counted(written).await?;
        let (run, old, new) = (&picture.run, &before["status"], &written["status"]);
        let (template, entered) = (&before["spec"]["workflowTemplateRef"], phases_entered(run, old, new));
        if text(&old["phase"]).is_empty() {
            metrics::entered_from(template, run, None);
        }
        for &phase in &entered {
            metrics::entered(&name.namespace, phase);
            metrics::entered_from(template, run, Some(phase));
        }
        if let Some(events) = &self.events {
            let wanted = self.controller().configuration.events;
            events.observe(wanted, write.program.as_deref(), picture, &entered, old, new);
        }
        Ok(Reply::Written(written))
    }

    /// Counts a write to a Workflow against the budget, and in the metrics.
    async fn counted(&self, write: impl Future<Output = tiphys_cluster::Result<Value>>) -> Result<Workflow> {
        self.queues.note_write();
        let result = write.await;
        metrics::status_written(result.as_ref().err());
        Ok(result?.into())
    }
}

/// Between two statuses. A run that ends before it is shown as Running has been so all the same.
fn phases_entered(run: &Run, old: &Value, new: &Value) -> Vec<Phase> {
    let entered = Phase::parse(text(&new["phase"])).filter(|_| new["phase"] != old["phase"]);
    let has_run_unseen =
        run.root.is_some() && old["phase"] == "Pending" && entered.is_some_and(Phase::is_terminal);
    has_run_unseen.then_some(Phase::Running).into_iter().chain(entered).collect()
}
