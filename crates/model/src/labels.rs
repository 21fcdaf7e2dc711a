//! The labels, annotations, gates and finalizers that Tiphys reads and writes.

// Argo's labels.
pub const WORKFLOW: &str = "workflows.argoproj.io/workflow";
pub const COMPLETED: &str = "workflows.argoproj.io/completed";
pub const PHASE: &str = "workflows.argoproj.io/phase";
pub const ARCHIVING_STATUS: &str = "workflows.argoproj.io/workflow-archiving-status";
pub const ON_EXIT: &str = "workflows.argoproj.io/on-exit";
pub const INSTANCE_ID: &str = "workflows.argoproj.io/controller-instanceid";
pub const CRON_WORKFLOW: &str = "workflows.argoproj.io/cron-workflow";
pub const WORKFLOW_TEMPLATE: &str = "workflows.argoproj.io/workflow-template";
pub const CLUSTER_WORKFLOW_TEMPLATE: &str = "workflows.argoproj.io/cluster-workflow-template";
pub const RESUBMITTED_FROM: &str = "workflows.argoproj.io/resubmitted-from-workflow";
pub const CONFIGMAP_TYPE: &str = "workflows.argoproj.io/configmap-type";

// Argo's annotations.
pub const NODE_NAME: &str = "workflows.argoproj.io/node-name";
pub const TRACE_ID: &str = "workflows.argoproj.io/trace-id";
pub const SPAN_ID: &str = "workflows.argoproj.io/span-id";
pub const NODE_ID: &str = "workflows.argoproj.io/node-id";
pub const POD_NAME_FORMAT: &str = "workflows.argoproj.io/pod-name-format";
pub const SCHEDULED_TIME: &str = "workflows.argoproj.io/scheduled-time";
pub const DISPLAY_NAME: &str = "workflows.argoproj.io/display-name";
pub const PROGRESS: &str = "workflows.argoproj.io/progress";

/// The scheduling gate that keeps a pod from running until its UID is committed.
pub const GATE: &str = "tiphys.io/start";
/// Keeps a pod until its result is committed, and a Workflow until its pods have ended.
pub const FINALIZER: &str = "tiphys.io/tracking";
/// On an unreleased pod: the slot of its shard.
pub const SLOT: &str = "tiphys.io/slot";
/// On a pod: the id of the database that knows about it.
pub const DATABASE: &str = "tiphys.io/database";
/// An annotation on a pod: the outage that its executor is waiting out.
pub const WAITING: &str = "tiphys.io/waiting";
/// An annotation on a pod: its [`crate::pod::PodId`].
pub const ATTEMPT: &str = "tiphys.io/attempt";
/// An annotation on the pod of a daemon step, for runtimes that must know that it will not end by itself.
pub const DAEMON: &str = "tiphys.io/daemon";
/// Labels on a Namespace: how many of its pods can run at once, and how many may be new in a second.
pub const POD_LIMIT: &str = "tiphys.io/pod-limit";
pub const POD_RATE: &str = "tiphys.io/pod-rate";
/// An annotation on a Steps or DAG template: how many items of each of its fan-outs may fail, as a
/// count or a percentage.
pub const FAILURE_BUDGET: &str = "tiphys.io/failure-budget";
/// An annotation on a Steps or DAG template: the format of the files that its loops go over.
pub const ITEMS_FORMAT: &str = "tiphys.io/items-format";
/// Annotations on a container or script template: the most pods of its pool, and the items at once in each.
pub const POOL: &str = "tiphys.io/pool";
pub const POOL_CONCURRENCY: &str = "tiphys.io/pool-concurrency";
/// The prefixes of annotations on a Workflow that replace a limit of the template named after the slash.
pub const PARALLELISM_OF: &str = "parallelism.tiphys.io";
pub const FAILURE_BUDGET_OF: &str = "failure-budget.tiphys.io";
pub const POOL_OF: &str = "pool.tiphys.io";
/// Annotations on a template, for the pods that `tiphys run` simulates: their standard output, their
/// output parameters as a JSON object, and their exit code.
pub const SIMULATED_RESULT: &str = "tiphys.io/simulated-result";
pub const SIMULATED_PARAMETERS: &str = "tiphys.io/simulated-parameters";
pub const SIMULATED_EXIT_CODE: &str = "tiphys.io/simulated-exit-code";
pub const SIMULATED: [&str; 3] = [SIMULATED_RESULT, SIMULATED_PARAMETERS, SIMULATED_EXIT_CODE];
/// An annotation on a Workflow, written with its status: `<database>/<UID>/<generation>`. The UID tells
/// it from a copy that `argo resubmit` made.
pub const RUN: &str = "tiphys.io/run";
/// An annotation on a Workflow, written with its status: `all` if that has every node, with whole values.
pub const NODES: &str = "tiphys.io/nodes";
/// An annotation on a Workflow in which attempts have been replaced: `status.progress` without those.
pub const ITEM_PROGRESS: &str = "tiphys.io/progress";
/// An annotation on a CronWorkflow: every tick up to this time has been fired or passed over.
pub const LAST_TICK: &str = "tiphys.io/last-tick";
/// An annotation on a CronWorkflow's child: the epoch of the leader that created it.
pub const FIRED_BY: &str = "tiphys.io/fired-by";
/// An annotation on a Workflow's claims and disruption budget: `<run>/<generation>` of their last user.
pub const USED_BY: &str = "tiphys.io/used-by";
/// An annotation on a Workflow that an archive retry made: the id of that command.
pub const RETRY_COMMAND: &str = "tiphys.io/retry-command";
