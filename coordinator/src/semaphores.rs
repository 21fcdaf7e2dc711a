//! Following the sizes of the semaphores that are in use.
//!
//! Only a definite answer denies a semaphore. While its size cannot be read, its waiters wait.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde_json::Value;
use tiphys_cluster::{Kind, Objects, Selection, found};
use tiphys_lang::configuration::ArgoSizes;
use tiphys_model::Lock;
use tiphys_model::names::is_object_name;
use tiphys_store::{ArgoTables, Store};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::argo_database::ArgoConnection;
use crate::config::Configured;
use crate::decide::Instruction;
use crate::mail::MailboxHandle;
use crate::trouble::{Reporter, Result};

/// For sizes in the database, which cannot be watched, and for those that are missing or unreadable.
const POLL: Duration = Duration::from_secs(1);

pub(crate) struct Sizer {
    pub store: Store,
    pub objects: Arc<dyn Objects>,
    pub mailbox: Arc<MailboxHandle>,
    pub configured: Configured,
    pub argo: ArgoConnection,
    pub reporter: Reporter,
}

impl Sizer {
    pub async fn follow_all(self: Arc<Self>) {
        let mut sizes = self.mailbox.watch_sizes();
        let mut followers = BTreeMap::new();
        loop {
            {
                let sizes = sizes.borrow_and_update();
                followers.retain(|lock, _| sizes.contains_key(lock));
                for lock in sizes.keys() {
                    let spawn = || AbortOnDropHandle::new(tokio::spawn(self.clone().follow(lock.clone())));
                    followers.entry(lock.clone()).or_insert_with(spawn);
                }
            }
            if sizes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn follow(self: Arc<Self>, lock: Lock) {
        let mut changes = match &lock {
            Lock::ConfigMap { namespace, name, .. } if is_object_name(namespace) && is_object_name(name) => {
                let (namespace, fields) = (Some(namespace.clone()), format!("metadata.name={name}"));
                Some(
                    self.objects
                        .watch(Kind::ConfigMap, Selection { namespace, fields, ..Selection::default() }),
                )
            }
            _ => None,
        };
        let mut sizes = self.mailbox.watch_sizes();
        loop {
            let is_known = self.refresh(&lock).await.unwrap_or_else(|trouble| {
                self.reporter.report("reading a semaphore's size", trouble);
                false
            });
            match &mut changes {
                // A ledger that is reloaded has forgotten the size.
                Some(changes) if is_known => tokio::select! {
                    _ = changes.next() => {}
                    _ = sizes.wait_for(|sizes| sizes.get(&lock) == Some(&None)) => {}
                },
                _ => sleep(POLL).await,
            }
        }
    }

    /// Tells the ledger what has changed. Returns whether the semaphore has a size.
    async fn refresh(&self, lock: &Lock) -> Result<bool> {
        let size = self.look_up(lock).await?;
        let known = self.mailbox.size_of(lock);
        let lock = lock.clone();
        match size.clone() {
            Ok(size) if known == Some(size) => {}
            Ok(size) => self.mailbox.send(Instruction::Resize { lock, size }).await?,
            Err(message) => self.mailbox.send(Instruction::Deny { lock, message }).await?,
        }
        Ok(size.is_ok())
    }

    async fn look_up(&self, lock: &Lock) -> Result<Result<u32, String>> {
        Ok(match lock {
            Lock::ConfigMap { namespace, name, key } => {
                let config_map = match is_object_name(namespace) && is_object_name(name) {
                    true => found(self.objects.get(Kind::ConfigMap, namespace, name).await)?,
                    false => None,
                };
                size_in(config_map.as_ref(), name, key)
            }
            Lock::DatabaseSemaphore { namespace, name } => match self.in_databases(namespace, name).await? {
                Ok(size) => Ok(size.clamp(0, u32::MAX.into()) as u32),
                Err(tables) => Err(format!("{tables} has no size for {lock}")),
            },
            Lock::Mutex { .. } | Lock::DatabaseMutex { .. } => Ok(1),
        })
    }

    /// Our own table comes first. The inner error says where it has looked.
    async fn in_databases(&self, namespace: &str, name: &str) -> Result<Result<i64, String>> {
        const OURS: &str = "the database's table \"semaphores\"";
        match self.store.semaphores().size(namespace, name).await {
            Ok(Some(size)) => return Ok(Ok(size)),
            Ok(None) | Err(tiphys_store::Error::Data(_)) => {}
            Err(error) => return Err(error.into()),
        }
        let ArgoSizes { database, table } = &self.configured.borrow().argo_sizes.clone();
        let Some(database) = database else { return Ok(Err(OURS.into())) };
        let read = |tables: ArgoTables| async move { tables.semaphore_size(table, namespace, name).await };
        let size = self.argo.with(database, read).await?.unwrap_or_default();
        Ok(size.map(i64::from).ok_or_else(|| format!("{OURS}, like Argo's table \"{table}\",")))
    }
}

fn size_in(config_map: Option<&Value>, name: &str, key: &str) -> Result<u32, String> {
    let config_map = config_map.ok_or_else(|| format!("configmaps \"{name}\" not found"))?;
    let text = config_map["data"][key].as_str();
    let text = text.ok_or_else(|| format!("Sync configuration key '{key}' not found in ConfigMap"))?;
    // The text is left out: the ConfigMap may be in a namespace that the workflow's owner cannot read.
    let size = text.trim().parse::<i64>();
    let size =
        size.map_err(|_| format!("Sync configuration key '{key}' in ConfigMap \"{name}\" is no number"))?;
    Ok(size.clamp(0, u32::MAX.into()) as u32)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_size_is_a_whole_number_under_its_key() {
        let config_map = json!({"data": {"two": "2\n", "below": "-1", "word": "hunter2"}});
        let size = |key| size_in(Some(&config_map), "sizes", key);
        assert_eq!([size("two"), size("below")], [Ok(2), Ok(0)]);
        assert_eq!(size("other"), Err("Sync configuration key 'other' not found in ConfigMap".into()));
        assert!(size("word").is_err_and(|message| !message.contains("hunter2")));
        assert_eq!(size_in(None, "sizes", "two"), Err("configmaps \"sizes\" not found".into()));
    }
}
