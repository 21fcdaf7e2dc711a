//! One replica's time as the leader: where its tasks are spawned, each with the handles that it uses.
//!
//! Nothing here outlives the term. The next one starts from the database and a fresh list of Workflows.

use std::sync::Arc;

use tiphys_cluster::Objects;
use tiphys_model::Run;
use tiphys_store::{Chore, Leader, SlotOwner, Store};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::argo_database::ArgoConnection;
use crate::cleanup::{self, Archiver, Cleaner, Expirer, HistoryLimit, TtlTimers, Unarchived};
use crate::config::{Config, Configured};
use crate::cron::{self, CronClient};
use crate::decide::NamespaceLimits;
use crate::decide::lifecycle::Controller;
use crate::estimates::{self, Estimates};
use crate::events::{self, Events};
use crate::fleet::{self, Fleet};
use crate::gauges::Sampler;
use crate::grpc::Sessions;
use crate::mail::{MailboxHandle, MailboxTask};
use crate::namespaces::NamespaceWatch;
use crate::queues::Queues;
use crate::run_stats::RunStats;
use crate::semaphores::Sizer;
use crate::template_changes::TemplateGuard;
use crate::traces::Traces;
use crate::trouble::{RETRY_PAUSE, Reporter};
use crate::workflows::{self, Reconciler, WorkflowWatch};

/// Waits for the database, and runs the leader's tasks until the term is over. A task that panics ends it,
/// since its memory cannot be trusted. Workers' sessions go to `current`.
pub(crate) async fn serve(
    config: &Config,
    store: &Store,
    objects: &Arc<dyn Objects>,
    leader: &Leader,
    current: &watch::Sender<Option<Sessions>>,
) {
    let (slots, unsettled) = loop {
        match tokio::try_join!(store.leases().slot_owners(), store.runs().unsettled()) {
            Ok(state) => break state,
            Err(error) => tracing::warn!(%error, "cannot take up the leader's work yet"),
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    };
    let (sessions, mut tasks) = spawn(config, store, objects, leader, slots, unsettled);
    let ended = sessions.term_ended.clone();
    current.send_replace(Some(sessions));
    while let Some(Some(done)) = ended.run_until_cancelled(tasks.join_next()).await {
        if let Err(error) = done {
            return tracing::error!(%error, "a leader's task has failed");
        }
    }
}

/// The tasks are aborted when the set is dropped.
fn spawn(
    config: &Config,
    store: &Store,
    objects: &Arc<dyn Objects>,
    leader: &Leader,
    slots: Vec<SlotOwner>,
    unsettled: Vec<Run>,
) -> (Sessions, JoinSet<()>) {
    let term_ended = CancellationToken::new();
    let reporter = Reporter { term_ended: term_ended.clone(), ready: config.ready.clone() };
    let fleet = Arc::new(Fleet::new(config.lease(), slots));
    let queues = Arc::new(Queues::new(config, &unsettled));
    let (mailbox, instructions) = MailboxHandle::new();
    let (events, estimates) = (Arc::new(Events::default()), Arc::new(Estimates::default()));
    let (run_stats, ttl_timers) = (Arc::new(RunStats::default()), Arc::new(TtlTimers::default()));
    let unarchived = Arc::new(Unarchived::default());
    let limits = NamespaceLimits { default: config.namespace_pods, ..NamespaceLimits::default() };
    let (published, namespace_limits) = watch::channel(config.namespace.is_some().then(|| limits.clone()));
    let mut tasks = JoinSet::new();

    // Workers, their shards' letters, and locks.
    tasks.spawn(fleet::place(fleet.clone(), store.clone(), leader.clone(), reporter.clone()));
    let mailbox_task = MailboxTask {
        handle: mailbox.clone(),
        store: store.clone(),
        leader: leader.clone(),
        fleet: fleet.clone(),
        queues: queues.clone(),
        namespace_limits,
        configured: config.configured.clone(),
        reporter: reporter.clone(),
    };
    tasks.spawn(mailbox_task.serve(instructions));
    let sizer = Sizer {
        store: store.clone(),
        objects: objects.clone(),
        mailbox: mailbox.clone(),
        configured: config.configured.clone(),
        argo: ArgoConnection::new(objects.clone()),
        reporter: reporter.clone(),
    };
    tasks.spawn(Arc::new(sizer).follow_all());

    // Workflows.
    let (controllers, controller) = watch::channel(Arc::new(Controller {
        database: store.identity().database.clone(),
        settings: config.settings.clone(),
        configuration: config.configured.borrow().clone(),
    }));
    tasks.spawn(follow_configuration(config.configured.clone(), controllers, queues.clone()));
    let guard = TemplateGuard {
        store: store.clone(),
        objects: objects.clone(),
        mailbox: mailbox.clone(),
        configured: config.configured.clone(),
        reporter: reporter.clone(),
    };
    tasks.spawn(guard.serve());
    let traces = config.collector.clone().map(|collector| {
        let (traces, sender) = Traces::new(collector, store.apart());
        tasks.spawn(sender);
        traces
    });
    let reconciler = Reconciler {
        controller,
        store: store.clone(),
        leader: leader.clone(),
        objects: objects.clone(),
        mailbox: mailbox.clone(),
        queues: queues.clone(),
        run_stats: run_stats.clone(),
        estimates: estimates.clone(),
        events: (config.event_qps > 0).then(|| events.clone()),
        traces,
        reporter: reporter.clone(),
    };
    tasks.spawn(Arc::new(reconciler).serve());
    let watch = WorkflowWatch {
        store: store.clone(),
        queues: queues.clone(),
        ttl_timers: ttl_timers.clone(),
        unarchived: unarchived.clone(),
        reporter: reporter.clone(),
    };
    tasks.spawn(watch.follow(objects.clone(), config.selection()));
    // A controller of one namespace has no right to watch namespaces, and has its flags.
    if config.namespace.is_none() {
        tasks.spawn(NamespaceWatch { queues: queues.clone(), limits, published }.follow(objects.clone()));
    }
    tasks.spawn(workflows::poll_commands(store.clone(), queues.clone(), reporter.clone()));
    tasks.spawn(workflows::poll_versions(store.clone(), queues.clone(), reporter.clone()));
    let crons = CronClient {
        objects: objects.clone(),
        instance_id: config.settings.instance_id.clone(),
        configured: config.configured.clone(),
        lease: config.lease(),
        epoch: leader.epoch(),
        reporter: reporter.clone(),
    };
    tasks.spawn(cron::serve(Arc::new(crons), config.selection()));

    // What is best effort.
    tasks.spawn(estimates::serve(estimates, store.apart(), leader.clone(), queues.clone(), reporter.clone()));
    tasks.spawn(events::send(events.clone(), objects.clone(), config.event_qps));
    let sampler = Sampler {
        store: store.clone(),
        fleet: fleet.clone(),
        mailbox: mailbox.clone(),
        queues: queues.clone(),
        run_stats,
    };
    tasks.spawn(sampler.serve());

    // Clean-up.
    let archiver = Archiver {
        objects: objects.clone(),
        connection: ArgoConnection::new(objects.clone()),
        config: config.clone(),
        reporter: reporter.clone(),
    };
    tasks.spawn(archiver.serve(unarchived));
    let expirer = Expirer {
        store: store.clone(),
        objects: objects.clone(),
        instance_id: config.settings.instance_id.clone(),
    };
    tasks.spawn(expirer.clone().serve(ttl_timers, reporter.clone()));
    let cleaner = Arc::new(Cleaner {
        store: store.clone(),
        leader: leader.clone(),
        objects: objects.clone(),
        config: config.clone(),
        expirer,
        events,
        reporter: reporter.clone(),
    });
    tasks.spawn(cleanup::plan(store.clone(), leader.clone(), reporter.clone()));
    for chore in Chore::ALL {
        tasks.spawn(cleaner.clone().serve(chore));
    }
    tasks.spawn(cleanup::prune_caches(store.clone(), objects.clone(), reporter.clone()));
    let history = HistoryLimit {
        objects: objects.clone(),
        instance_id: config.settings.instance_id.clone(),
        configured: config.configured.clone(),
        reporter: reporter.clone(),
    };
    tasks.spawn(history.serve(config.selection()));
    tasks.spawn(cleanup::prune_archive(store.clone(), leader.clone(), config.clone(), reporter));

    (Sessions { fleet, mailbox, queues, term_ended }, tasks)
}

/// Passes each edit on to those who do not look for themselves.
async fn follow_configuration(
    mut configured: Configured,
    controller: watch::Sender<Arc<Controller>>,
    queues: Arc<Queues>,
) {
    configured.mark_changed();
    while configured.changed().await.is_ok() {
        let configuration = configured.borrow_and_update().clone();
        let (limit, namespace_limit) = (configuration.parallelism, configuration.namespace_parallelism);
        controller.send_modify(|controller| Arc::make_mut(controller).configuration = configuration);
        queues.change_start_queue(|queue| queue.set_limits(limit, namespace_limit));
    }
}
