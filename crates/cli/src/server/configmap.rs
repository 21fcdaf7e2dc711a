//! Following Argo's `workflow-controller-configmap`, and the restrictions in a second one, in every replica.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use serde_json::Value;
use tiphys_cluster::{Kind, Kubernetes, Objects, Selection, found};
use tiphys_coordinator::{Configured, Name};
use tiphys_lang::configuration::{self, Configuration, Referencing, Restrictions};
use tiphys_model::names::is_object_name;
use tokio::sync::watch;

/// A watch does not say when it has lost its rights, so the ConfigMap is read this often as well.
const POLL: Duration = Duration::from_secs(10);
const POLL_IN_TROUBLE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Argo's settings")]
pub struct ConfigMapFlags {
    /// Argo's workflow-controller-configmap, whose edits are followed. A flag that is given wins over it
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = object_name)]
    configmap: Option<String>,
    /// A second ConfigMap, of which only workflowRestrictions counts. While it cannot be read, no workflow starts
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = object_name)]
    restrictions_from: Option<String>,
    /// More fields of the spec that workflowRestrictions lets a Workflow set
    #[arg(long, value_name = "FIELDS", value_delimiter = ',', value_parser = spec_field)]
    user_override_allowlist: Vec<String>,
}

fn object_name(text: &str) -> Result<String> {
    ensure!(text.is_empty() || text.splitn(2, '/').all(is_object_name), "expected NAME or NAMESPACE/NAME");
    Ok(text.into())
}

fn spec_field(text: &str) -> Result<String> {
    let name = text.trim();
    let field = if name.is_empty() { Some("") } else { configuration::spec_field(name) };
    Ok(field.context("a Workflow's spec has no such field")?.into())
}

impl ConfigMapFlags {
    pub fn has_configmap(&self) -> bool {
        super::given(&self.configmap).is_some()
    }

    /// Waits until the ConfigMap can be used: without it we would not know which Workflows are ours, or what
    /// they may do. `given` has what the other flags say.
    pub async fn follow(&self, mut given: Configuration, cluster: Arc<Kubernetes>) -> Configured {
        given.restrictions.also_allowed.clone_from(&self.user_override_allowlist);
        let (mut sources, mut streams) = (Sources::new(given), Vec::new());
        sources.own_namespace = cluster.default_namespace().into();
        for (role, flag) in [(Role::Own, &self.configmap), (Role::Restrictions, &self.restrictions_from)] {
            let Some(text) = super::given(flag) else { continue };
            let (namespace, name) = text.split_once('/').unwrap_or((cluster.default_namespace(), &text));
            let name = Name { namespace: namespace.into(), name: name.into() };
            sources.expect(role);
            sources.flags.restrictions.set_in.push(name.namespace.clone());
            streams.push(sightings(cluster.clone(), role, name));
        }
        let mut sightings = stream::select_all(streams);
        let first = loop {
            match sources.in_force() {
                Some(first) => break first,
                None => sightings.next().await.into_iter().for_each(|it| sources.handle_sighting(it)),
            }
        };
        let (published, configured) = watch::channel(Arc::new(first));
        tokio::spawn(async move {
            while let Some(sighting) = sightings.next().await {
                sources.handle_sighting(sighting);
                sources.in_force().into_iter().for_each(|next| drop(published.send_replace(next.into())));
            }
        });
        configured
    }
}

#[derive(Clone, Copy)]
enum Role {
    Own,
    Restrictions,
}

struct Sighting {
    role: Role,
    name: Name,
    /// `None` if the ConfigMap does not exist.
    data: Result<Option<Value>, String>,
}

/// The ConfigMap's first state, and each that differs from the last. The watch only says when to look.
fn sightings(objects: Arc<dyn Objects>, role: Role, name: Name) -> BoxStream<'static, Sighting> {
    let fields = format!("metadata.name={}", name.name);
    let selection = Selection { namespace: Some(name.namespace.clone()), fields, ..Selection::default() };
    let events = objects.watch(Kind::ConfigMap, selection);
    stream::unfold((events, None::<Result<_, _>>), move |(mut events, last)| {
        let (objects, name) = (objects.clone(), name.clone());
        async move {
            loop {
                if let Some(last) = &last {
                    _ = tokio::time::timeout(
                        if last.is_ok() { POLL } else { POLL_IN_TROUBLE },
                        events.next(),
                    )
                    .await;
                }
                let object = found(objects.get(Kind::ConfigMap, &name.namespace, &name.name).await);
                let data = object.map(|it| it.map(|mut it| it["data"].take())).map_err(|it| it.to_string());
                if last.as_ref() != Some(&data) {
                    return Some((Sighting { role, name, data: data.clone() }, (events, Some(data))));
                }
            }
        }
    })
    .boxed()
}

/// What the configuration is made of. A part is `None` until it has been read.
struct Sources {
    flags: Configuration,
    own_namespace: String,
    /// The last that was good.
    own: Option<Configuration>,
    /// Of the second ConfigMap, or why they are not known.
    restrictions: Option<Result<Referencing, String>>,
}

impl Sources {
    fn new(flags: Configuration) -> Self {
        let (own, restrictions) = (Some(Configuration::default()), Some(Ok(Referencing::Optional)));
        Self { flags, own_namespace: String::new(), own, restrictions }
    }

    fn expect(&mut self, role: Role) {
        match role {
            Role::Own => self.own = None,
            Role::Restrictions => self.restrictions = None,
        }
    }

    fn handle_sighting(&mut self, Sighting { role, name, data }: Sighting) {
        match role {
            Role::Own => self.take_own(&name, data),
            Role::Restrictions => self.take_restrictions(&name, data),
        }
    }

    fn take_own(&mut self, name: &Name, data: Result<Option<Value>, String>) {
        let exists = !matches!(data, Ok(None));
        let reading = data.map(|data| configuration::read(&data.unwrap_or_default()));
        let mut reading = match reading.and_then(|reading| reading.errors().map_or(Ok(reading), Err)) {
            Ok(reading) => reading,
            Err(cause) if self.own.is_some() => {
                return tracing::error!(configmap = %name, cause, "cannot use the ConfigMap: keeping the last good settings");
            }
            Err(cause) => {
                return tracing::error!(configmap = %name, cause, "cannot use the ConfigMap: waiting for it, and doing nothing else");
            }
        };
        for warning in &reading.problems {
            tracing::warn!(configmap = %name, "{warning}");
        }
        for flag in lay_flags_over(&self.flags, &mut reading.configuration) {
            tracing::warn!(configmap = %name, "{flag} is given, and wins over the ConfigMap");
        }
        tracing::info!(configmap = %name, exists, honoured = reading.honoured.join(","), "read the ConfigMap");
        reading.configuration.locate(&name.namespace, &self.own_namespace);
        self.own = Some(reading.configuration);
    }

    fn take_restrictions(&mut self, name: &Name, data: Result<Option<Value>, String>) {
        let data = data.and_then(|data| data.ok_or_else(|| "it does not exist".into()));
        let read = data.and_then(|data| configuration::read_referencing(&data)).map_err(|cause| {
            format!(
                "the workflowRestrictions in ConfigMap {name} (--restrictions-from) cannot be read: {cause}"
            )
        });
        match &read {
            Ok(referencing) => {
                tracing::info!(configmap = %name, ?referencing, "read the workflowRestrictions")
            }
            Err(cause) => tracing::error!("no workflow starts, since {cause}"),
        }
        self.restrictions = Some(read);
    }

    fn in_force(&self) -> Option<Configuration> {
        let mut configuration = self.own.clone()?;
        lay_flags_over(&self.flags, &mut configuration);
        match self.restrictions.clone()? {
            Ok(referencing) => configuration.restrictions.tighten(referencing),
            Err(cause) => configuration.restrictions.doubt = Some(cause),
        }
        Some(configuration)
    }
}

/// Returns the flags that have replaced another value.
fn lay_flags_over(flags: &Configuration, read: &mut Configuration) -> Vec<&'static str> {
    fn replaces<T: Clone + PartialEq>(flag: &Option<T>, read: &mut Option<T>) -> bool {
        flag.as_ref().is_some_and(|flag| read.replace(flag.clone()).is_some_and(|old| old != *flag))
    }
    read.restrictions =
        Restrictions { referencing: read.restrictions.referencing, ..flags.restrictions.clone() };
    (read.executor_plugins, read.workflow_level_plugins) =
        (flags.executor_plugins, flags.workflow_level_plugins);
    let all = [
        ("--instance-id", replaces(&flags.instance_id, &mut read.instance_id)),
        ("--namespace", replaces(&flags.namespace, &mut read.namespace)),
        ("--parallelism", replaces(&flags.parallelism, &mut read.parallelism)),
        ("--namespace-parallelism", replaces(&flags.namespace_parallelism, &mut read.namespace_parallelism)),
        ("--workflow-defaults", replaces(&flags.workflow_defaults, &mut read.workflow_defaults)),
        ("--artifact-repository", replaces(&flags.artifact_repository, &mut read.artifact_repository)),
        ("--replacements", replaces(&flags.replacements, &mut read.replacements)),
        ("--archive-retention", replaces(&flags.archive_retention, &mut read.archive_retention)),
    ];
    all.into_iter().filter(|(_, has_replaced)| *has_replaced).map(|(flag, _)| flag).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn see(sources: &mut Sources, role: Role, data: Result<Option<Value>, String>) -> Option<Configuration> {
        let name = Name { namespace: "n".into(), name: "c".into() };
        sources.handle_sighting(Sighting { role, name, data });
        sources.in_force()
    }

    fn restricted(word: &str) -> Result<Option<Value>, String> {
        Ok(Some(json!({"workflowRestrictions": format!("templateReferencing: {word}")})))
    }

    #[test]
    fn nothing_is_in_force_until_the_configmap_is_good_and_then_the_last_good_one_is() {
        let mut sources = Sources::new(Configuration { parallelism: Some(1), ..Configuration::default() });
        sources.expect(Role::Own);
        let bad = [Err("forbidden".to_owned()), restricted("Stict")];
        assert!(bad.iter().all(|data| see(&mut sources, Role::Own, data.clone()).is_none()));
        let data = json!({"parallelism": "5", "namespaceParallelism": "2"});
        let good = see(&mut sources, Role::Own, Ok(Some(data))).unwrap();
        assert_eq!((good.parallelism, good.namespace_parallelism), (Some(1), Some(2)));
        assert!(bad.iter().all(|data| see(&mut sources, Role::Own, data.clone()).as_ref() == Some(&good)));
        assert_eq!(see(&mut sources, Role::Own, Ok(None)), Some(sources.flags.clone()));
    }

    #[test]
    fn the_stricter_restriction_holds_and_one_that_cannot_be_read_is_in_doubt() {
        let mut sources = Sources::new(Configuration::default());
        sources.expect(Role::Restrictions);
        assert_eq!(see(&mut sources, Role::Own, restricted("Strict")), None);
        let mut after = |data| see(&mut sources, Role::Restrictions, data).unwrap().restrictions;
        for unreadable in [Ok(None), Err("forbidden".into()), restricted("Stict")] {
            assert_eq!(after(restricted("Secure")).referencing, Referencing::Secure);
            assert!(after(unreadable).doubt.unwrap().contains("ConfigMap n/c"));
        }
        let known = after(Ok(Some(Value::Null)));
        assert_eq!((known.referencing, known.doubt), (Referencing::Strict, None));
    }
}
