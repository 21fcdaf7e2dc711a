//! Argo's `workflow-controller-configmap`, in both its forms: one key `config`, or a key for each setting.
//!
//! [`KEYS`] says what becomes of each key. As in Argo, a name matches in any case of letters, and one that is
//! not known is an error, since it may be a misspelt security rule.

mod databases;
mod keys;
mod restrictions;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Map, Value};
use tiphys_model::{Image, Rate, Settings};

pub use self::databases::{ArgoArchive, ArgoDatabase, ArgoSizes, SecretKey};
use self::keys::Fate;
pub use self::keys::{KEYS, Key};
pub use self::restrictions::{Referencing, Restrictions, SPEC_CHANGED, referenced_template, spec_field};
use crate::diagnostic::{Diagnostic, suggestion};
use crate::field::{At, Field};
use crate::yaml;

/// Argo's Helm chart puts the name of the release before it.
pub const USUAL_NAME: &str = "workflow-controller-configmap";

/// What an operator may change while the coordinators run. What is `None` has not been set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Configuration {
    pub instance_id: Option<String>,
    pub namespace: Option<String>,
    /// How many workflows may run at once.
    pub parallelism: Option<u32>,
    /// The same for each namespace that has no limit of its own in a label.
    pub namespace_parallelism: Option<u32>,
    /// Of new pods, in all namespaces together.
    pub pod_rate: Option<Rate>,
    /// How long others may edit a new Workflow before its spec is frozen.
    pub initial_delay: Duration,
    pub restrictions: Restrictions,
    /// `metadata` and `spec`.
    pub workflow_defaults: Option<Value>,
    pub artifact_repository: Option<Value>,
    pub main_container: Option<Value>,
    pub executor_container: Map<String, Value>,
    pub images: BTreeMap<String, Image>,
    pub replacements: Option<u32>,
    pub pod_gc_delay: Option<Duration>,
    pub retention_policy: Option<RetentionPolicy>,
    /// [`Duration::MAX`] is for ever.
    pub archive_retention: Option<Duration>,
    pub argo_archive: ArgoArchive,
    pub argo_sizes: ArgoSizes,
    pub events: WantedEvents,
    /// Executor plugins may be defined in ConfigMaps. Only a flag says so, as for the next.
    pub executor_plugins: bool,
    /// They may be defined in `spec.executorPlugins`.
    pub workflow_level_plugins: bool,
    /// `links`, `columns` and `navColor`, as Argo's API gives them to its clients.
    pub for_clients: Map<String, Value>,
}

/// How many finished Workflows of each phase are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetentionPolicy {
    pub succeeded: u32,
    pub failed: u32,
    pub errored: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WantedEvents {
    pub of_workflows: bool,
    pub of_nodes: bool,
    /// The events of a node that has a pod are the pod's, and not the Workflow's.
    pub as_pods: bool,
}

impl Default for WantedEvents {
    fn default() -> Self {
        Self { of_workflows: true, of_nodes: true, as_pods: false }
    }
}

impl Configuration {
    /// `home` is the ConfigMap's namespace, and `own` the one that this process runs in.
    pub fn locate(&mut self, home: &str, own: &str) {
        let databases = self.argo_archive.database.iter_mut().chain(&mut self.argo_sizes.database);
        databases.for_each(|database| database.locate(home, own));
    }

    /// What a run that is admitted now is to keep.
    pub fn over(&self, base: &Settings) -> Settings {
        Settings {
            artifact_repository: self
                .artifact_repository
                .clone()
                .or_else(|| base.artifact_repository.clone()),
            replacements: self.replacements.unwrap_or(base.replacements),
            main_container: self.main_container.clone(),
            executor_container: self.executor_container.clone(),
            images: self.images.clone(),
            pod_gc_delay: self.pod_gc_delay,
            ..base.clone()
        }
    }
}

#[derive(Debug, Default)]
pub struct Reading {
    /// Not to be used if there is an error among the problems.
    pub configuration: Configuration,
    /// The names of the keys that it sets, and that are honoured.
    pub honoured: Vec<&'static str>,
    /// Each key that has no meaning here is a warning.
    pub problems: Vec<Diagnostic>,
}

/// Reads a ConfigMap's `data`.
pub fn read(data: &Value) -> Reading {
    Reading::of(data, |_| true)
}

/// Reads `workflowRestrictions` alone, whatever is wrong with the other keys.
pub fn read_referencing(data: &Value) -> Result<Referencing, String> {
    let reading = Reading::of(data, |key| key.eq_ignore_ascii_case(keys::RESTRICTIONS));
    reading.errors().map_or(Ok(reading.configuration.restrictions.referencing), Err)
}

impl Reading {
    /// Why it cannot be used, if it cannot.
    pub fn errors(&self) -> Option<String> {
        let errors: Vec<_> =
            self.problems.iter().filter(|it| it.is_error()).map(ToString::to_string).collect();
        (!errors.is_empty()).then(|| errors.join("; "))
    }

    fn of(data: &Value, is_wanted: fn(&str) -> bool) -> Self {
        let (mut reading, data) = (Self::default(), At { value: data, field: Field::default().key("data") });
        if let Err(problem) = reading.take_data(&data, is_wanted) {
            reading.problems.push(problem);
        }
        reading
    }

    fn take_data(&mut self, data: &At, is_wanted: fn(&str) -> bool) -> values::Result<()> {
        let parse = |written: &At| {
            let text = values::text(written)?.unwrap_or_default();
            yaml::parse_value(&text).map_err(|cause| Diagnostic::error(&written.field, cause))
        };
        let entries = values::entries(data)?;
        if let Some(whole) = data.find("config") {
            if entries.len() > 1 {
                return Err(Diagnostic::error(&whole.field, "a ConfigMap with this key can have no other"));
            }
            let whole = At { value: &parse(&whole)?, field: whole.field };
            let settings = values::entries(&whole)?.into_iter().filter(|(name, _)| is_wanted(name));
            settings.for_each(|(name, setting)| self.take("", name, &setting));
            return Ok(());
        }
        for (name, written) in entries.into_iter().filter(|(name, _)| is_wanted(name)) {
            match parse(&written) {
                Ok(value) => self.take("", name, &At { value: &value, field: written.field }),
                Err(problem) => self.problems.push(problem),
            }
        }
        Ok(())
    }

    /// `parent` is empty, or ends with a dot.
    fn take(&mut self, parent: &str, name: &str, setting: &At) {
        let siblings = || KEYS.iter().filter_map(|key| Some((key, key.name.strip_prefix(parent)?)));
        let first = |rest: &'static str| rest.split('.').next().unwrap_or(rest);
        let found = siblings().find(|(_, rest)| first(rest).eq_ignore_ascii_case(name));
        let taken = match found.or_else(|| siblings().find(|(_, rest)| *rest == "*")) {
            None => {
                let hint = suggestion(name, siblings().map(|(_, rest)| first(rest)));
                Err(Diagnostic::error(&setting.field, format!("unknown key{hint}")))
            }
            Some(_) if setting.value.is_null() || setting.value == "" => Ok(()),
            Some((_, rest)) if rest.contains('.') => values::entries(setting).map(|members| {
                let parent = format!("{parent}{}.", first(rest));
                members.iter().for_each(|(name, member)| self.take(&parent, name, member));
            }),
            Some((Key { fate: Fate::NoMeaning(reason), .. }, _)) => {
                self.warn(setting, format!("has no meaning here: {reason}"));
                Ok(())
            }
            Some((Key { name, fate: Fate::Honoured(read) }, _)) => {
                self.honoured.push(name);
                read(setting, self)
            }
        };
        self.problems.extend(taken.err());
    }

    fn warn(&mut self, setting: &At, message: impl Into<String>) {
        self.problems.push(Diagnostic::warning(&setting.field, message));
    }
}
