//! Every key of Argo's ConfigMap, and what becomes of it.

use std::time::Duration;

use serde_json::{Map, Value};
use tiphys_model::{ArtifactLocation, Image, LocationKind, Rate};

use super::values::{self, Result, boolean, count, expected, members, text, texts};
use super::{Reading, Referencing, RetentionPolicy, databases};
use crate::field::At;
use crate::schema;

pub(super) const RESTRICTIONS: &str = "workflowRestrictions";

pub struct Key {
    /// `a.b` is the field `b` of the key `a`, and `a.*` all of its fields that are not listed.
    pub name: &'static str,
    pub(super) fate: Fate,
}

pub(super) enum Fate {
    Honoured(fn(&At, &mut Reading) -> Result<()>),
    /// With the reason.
    NoMeaning(&'static str),
}

impl Key {
    /// Why it has no meaning here. `None` if it is honoured.
    pub fn no_meaning(&self) -> Option<&'static str> {
        match self.fate {
            Fate::Honoured(_) => None,
            Fate::NoMeaning(reason) => Some(reason),
        }
    }
}

const fn honoured(name: &'static str, read: fn(&At, &mut Reading) -> Result<()>) -> Key {
    Key { name, fate: Fate::Honoured(read) }
}

const fn no_meaning(name: &'static str, reason: &'static str) -> Key {
    Key { name, fate: Fate::NoMeaning(reason) }
}

const ONLY_POSTGRESQL: &str = "Tiphys reaches Argo's tables only in PostgreSQL";
const OWN_CONNECTIONS: &str = "Tiphys opens two connections at most, and tries again for as long as it takes";
const ARGO_SERVERS: &str = "it is Argo Server's setting, and that goes on reading it";
const OWN_METRICS: &str = "metrics are set by `--metrics`, `--metrics-readers` and `--plain-text`";

pub static KEYS: &[Key] = &[
    honoured("instanceID", |at, out| text(at).map(|id| out.configuration.instance_id = id)),
    honoured("namespace", |at, out| text(at).map(|name| out.configuration.namespace = name)),
    honoured(RESTRICTIONS, restrictions),
    honoured("parallelism", |at, out| count(at).map(|most| out.configuration.parallelism = most)),
    honoured("namespaceParallelism", |at, out| {
        count(at).map(|most| out.configuration.namespace_parallelism = most)
    }),
    honoured("resourceRateLimit", pod_rate),
    honoured("initialDelay", |at, out| {
        values::duration(at).map(|delay| out.configuration.initial_delay = delay.unwrap_or_default())
    }),
    honoured("workflowDefaults", |at, out| {
        out.configuration.workflow_defaults = Some(cleaned(at, "Workflow", out));
        Ok(())
    }),
    honoured("artifactRepository", artifact_repository),
    honoured("mainContainer", |at, out| {
        out.configuration.main_container = Some(cleaned(at, "Container", out));
        Ok(())
    }),
    honoured("executor.resources", |at, out| of_executor("resources", cleaned(at, "Resources", out), out)),
    honoured("executor.securityContext", |at, out| {
        of_executor("securityContext", cleaned(at, "ContainerSecurity", out), out)
    }),
    honoured("executor.env", |at, out| {
        of_executor("env", values::items(at)?.iter().map(|it| cleaned(it, "Env", out)).collect(), out)
    }),
    honoured("executor.imagePullPolicy", |at, out| match at.value.as_str() {
        Some(policy @ ("Always" | "IfNotPresent" | "Never")) => {
            of_executor("imagePullPolicy", policy.into(), out)
        }
        _ => Err(expected(at, "Always, IfNotPresent or Never")),
    }),
    honoured("images", images),
    honoured("failedPodRestart", replacements),
    honoured("podGCDeleteDelayDuration", |at, out| {
        values::duration(at).map(|delay| out.configuration.pod_gc_delay = delay)
    }),
    honoured("retentionPolicy", retention_policy),
    honoured("persistence.archive", archive),
    honoured("persistence.archiveTTL", |at, out| {
        let ttl = values::days_or_duration(at)?.filter(|ttl| !ttl.is_zero());
        out.configuration.archive_retention = Some(ttl.unwrap_or(Duration::MAX));
        out.configuration.argo_archive.ttl = ttl;
        Ok(())
    }),
    honoured("persistence.postgresql", |at, out| {
        databases::postgresql(at, out).map(|database| out.configuration.argo_archive.database = database)
    }),
    honoured("persistence.archiveLabelSelector", |at, out| {
        databases::selector(at).map(|selector| out.configuration.argo_archive.selector = selector)
    }),
    honoured("persistence.clusterName", |at, out| {
        text(at).map(|name| out.configuration.argo_archive.cluster = name.unwrap_or_default())
    }),
    honoured("synchronization.postgresql", |at, out| {
        databases::postgresql(at, out).map(|database| out.configuration.argo_sizes.database = database)
    }),
    honoured("synchronization.limitTableName", |at, out| {
        text(at).map(|name| out.configuration.argo_sizes.table = name.unwrap_or_default())
    }),
    honoured("workflowEvents", |at, out| {
        let [enabled] = members(at, ["enabled"])?;
        boolean(&enabled).map(|enabled| out.configuration.events.of_workflows = enabled.unwrap_or(true))
    }),
    honoured("nodeEvents", |at, out| {
        let [enabled, as_pods] = members(at, ["enabled", "sendAsPod"])?;
        out.configuration.events.of_nodes = boolean(&enabled)?.unwrap_or(true);
        boolean(&as_pods).map(|as_pods| out.configuration.events.as_pods = as_pods.unwrap_or(false))
    }),
    honoured("links", links),
    honoured("columns", |at, out| {
        let columns = values::items(at)?.into_iter().map(|column| record(&column, ["name", "type", "key"]));
        for_clients("columns", columns.collect::<Result<_>>()?, out)
    }),
    honoured("navColor", |at, out| for_clients("navColor", text(at)?.into(), out)),
    no_meaning("executor.image", "pods run Tiphys' own executor, from `--executor-image`"),
    no_meaning("executor.args", "they are arguments of Argo's executor"),
    no_meaning("executor.*", "Argo does not read the container's other fields either"),
    no_meaning(
        "initlessPod",
        "no pod has a `wait` container, and only one that needs the executor has an init container",
    ),
    no_meaning(
        "disableAgentPodCreation",
        "there is no agent pod, and an `http` or `plugin` step has a pod of its own",
    ),
    no_meaning(
        "kubeConfig",
        "pods run in the cluster of their Workflow, and only a `resource` step calls its API server",
    ),
    no_meaning(
        "podGCGracePeriodSeconds",
        "`podGC` deletes only pods that have ended, and those get no grace period",
    ),
    no_meaning("podSpecLogStrategy", "a pod's spec may hold a token, so it is never logged"),
    no_meaning(
        "artifactDrivers",
        "Tiphys does not run artifact plugins, and refuses a workflow that names one",
    ),
    no_meaning("metricsConfig", OWN_METRICS),
    no_meaning("telemetryConfig", OWN_METRICS),
    no_meaning("sso", ARGO_SERVERS),
    no_meaning("persistence.nodeStatusOffLoad", "nodes are always in Tiphys' database, and never in Argo's"),
    no_meaning("persistence.mysql", ONLY_POSTGRESQL),
    no_meaning("persistence.connectionPool", OWN_CONNECTIONS),
    no_meaning("persistence.connectionTimeoutSeconds", OWN_CONNECTIONS),
    no_meaning("persistence.reconnectionConfig", OWN_CONNECTIONS),
    no_meaning("persistence.skipMigration", "Tiphys never changes the schema of Argo's database"),
    no_meaning("synchronization.mysql", ONLY_POSTGRESQL),
    no_meaning("synchronization.enableAPI", ARGO_SERVERS),
    no_meaning(
        "synchronization.*",
        "who holds a database lock is in Tiphys' own database, and no other controller shares that",
    ),
];

fn cleaned(at: &At, record: &'static str, out: &mut Reading) -> Value {
    schema::clean(at.value, record, &at.field, &mut out.problems)
}

/// Argo's chart writes empty maps, which must not replace what the executor would have had.
fn of_executor(field: &str, value: Value, out: &mut Reading) -> Result<()> {
    if !value.as_object().is_some_and(Map::is_empty) {
        out.configuration.executor_container.insert(field.into(), value);
    }
    Ok(())
}

fn for_clients(field: &str, value: Value, out: &mut Reading) -> Result<()> {
    out.configuration.for_clients.insert(field.into(), value);
    Ok(())
}

/// A map of these texts.
fn record<const N: usize>(at: &At, names: [&'static str; N]) -> Result<Value> {
    let fields = names.into_iter().zip(members(at, names)?);
    fields.map(|(name, member)| Ok((name, text(&member)?.unwrap_or_default()))).collect()
}

/// Argo takes a word that it does not know for no restriction.
fn restrictions(at: &At, out: &mut Reading) -> Result<()> {
    let [written] = members(at, ["templateReferencing"])?;
    let referencing = match text(&written)?.as_deref() {
        None | Some("") => Referencing::Optional,
        Some("Strict") => Referencing::Strict,
        Some("Secure") => Referencing::Secure,
        Some(_) => return Err(expected(&written, "Strict or Secure")),
    };
    out.configuration.restrictions.tighten(referencing);
    Ok(())
}

fn pod_rate(at: &At, out: &mut Reading) -> Result<()> {
    let [limit, burst] = members(at, ["limit", "burst"])?;
    let per_second = limit.value.as_f64().filter(|rate| *rate > 0.0);
    let per_second = per_second.ok_or_else(|| expected(&limit, "a number of pods a second, above 0"))?;
    out.configuration.pod_rate = Some(Rate { per_second, burst: count(&burst)?.unwrap_or(1).into() });
    Ok(())
}

fn artifact_repository(at: &At, out: &mut Reading) -> Result<()> {
    const FIELDS: [&str; 8] = ["archiveLogs", "s3", "gcs", "azure", "oss", "artifactory", "hdfs", "plugin"];
    let [archive_logs, locations @ ..] = members(at, FIELDS)?;
    let mut repository = Map::new();
    repository.extend(boolean(&archive_logs)?.map(|wanted| (FIELDS[0].into(), wanted.into())));
    for (kind, location) in FIELDS[1..].iter().zip(locations) {
        if !values::entries(&location)?.is_empty() {
            repository.insert((*kind).into(), location.value.clone());
        }
    }
    if let Some(ArtifactLocation { kind: kind @ (LocationKind::Hdfs | LocationKind::Plugin), .. }) =
        ArtifactLocation::among(&repository)
    {
        out.warn(
            at,
            format!("Tiphys does not support a repository of kind {kind}: a step that needs it is Error"),
        );
    }
    out.configuration.artifact_repository = (!repository.is_empty()).then(|| repository.into());
    Ok(())
}

fn images(at: &At, out: &mut Reading) -> Result<()> {
    for (name, image) in values::entries(at)? {
        let [entrypoint, cmd] = members(&image, ["entrypoint", "cmd"])?;
        let image = Image { entrypoint: texts(&entrypoint)?, cmd: texts(&cmd)? };
        out.configuration.images.insert(name.into(), image);
    }
    Ok(())
}

fn replacements(at: &At, out: &mut Reading) -> Result<()> {
    const ARGOS_DEFAULT: u32 = 3;
    let [enabled, most] = members(at, ["enabled", "maxRestarts"])?;
    let most = count(&most)?.unwrap_or(ARGOS_DEFAULT);
    out.configuration.replacements = Some(if boolean(&enabled)? == Some(true) { most } else { 0 });
    Ok(())
}

fn retention_policy(at: &At, out: &mut Reading) -> Result<()> {
    let mut kept = |of_phase: At| {
        if of_phase.value.is_null() {
            out.warn(
                &of_phase,
                "is not set, so as in Argo every such Workflow is deleted as soon as it ends",
            );
        }
        count(&of_phase).map(Option::unwrap_or_default)
    };
    let [succeeded, failed, errored] = members(at, ["completed", "failed", "errored"])?;
    let policy =
        RetentionPolicy { succeeded: kept(succeeded)?, failed: kept(failed)?, errored: kept(errored)? };
    out.configuration.retention_policy = Some(policy);
    Ok(())
}

/// Argo's archive has no end unless `archiveTTL` gives one. Turning it off deletes nothing from it.
fn archive(at: &At, out: &mut Reading) -> Result<()> {
    if boolean(at)? == Some(true) {
        out.configuration.archive_retention.get_or_insert(Duration::MAX);
        out.configuration.argo_archive.is_wanted = true;
    } else {
        out.warn(
            at,
            "Tiphys' own archive keeps runs all the same: `--archive-retention 0` forgets each with its Workflow",
        );
    }
    Ok(())
}

/// A page that shows a link must not be made to run a script.
fn links(at: &At, out: &mut Reading) -> Result<()> {
    let mut links = Vec::new();
    for written in values::items(at)? {
        let link = record(&written, ["name", "scope", "url"])?;
        let url = link["url"].as_str().unwrap_or_default().to_ascii_lowercase();
        if url.starts_with("http://") || url.starts_with("https://") {
            links.push(link);
        } else {
            out.warn(&written, "is left out, since its url begins with neither http:// nor https://");
        }
    }
    for_clients("links", links.into(), out)
}
