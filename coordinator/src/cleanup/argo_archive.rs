//! Copying finished Workflows to Argo's archive, where Argo Server finds them once they are deleted.
//!
//! The record of what is left to do is Argo's own label. The final status sets it to `Pending`, and this makes
//! it `Archived`. Until then no TTL or history limit deletes the Workflow.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tiphys_cluster::{Kind, Objects, found};
use tiphys_engine::view;
use tiphys_lang::configuration::{ArgoArchive, ArgoDatabase};
use tiphys_model::{Time, labels};
use tiphys_store::Owner;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::progress::TROUBLE_PAUSE;
use crate::argo_database::ArgoConnection;
use crate::config::Config;
use crate::decide::lifecycle::Workflow;
use crate::mutex::lock;
use crate::name::Name;
use crate::objects::awaits_archiving;
use crate::trouble::{Reporter, Result, Trouble};

const EXPIRY_POLL: Duration = Duration::from_secs(60);
/// In one transaction.
const MOST_EXPIRED: u32 = 100;

/// The Workflows that the watch has shown as `Pending`.
#[derive(Default)]
pub(crate) struct Unarchived {
    names: Mutex<BTreeSet<Name>>,
    added: Notify,
}

impl Unarchived {
    pub fn handle_seen(&self, object: &Workflow) {
        if awaits_archiving(object) {
            self.add([object.name()]);
        }
    }

    fn add(&self, names: impl IntoIterator<Item = Name>) {
        lock(&self.names).extend(names);
        self.added.notify_one();
    }

    async fn take_all(&self) -> BTreeSet<Name> {
        self.added.notified().await;
        std::mem::take(&mut lock(&self.names))
    }
}

pub(crate) struct Archiver {
    pub objects: Arc<dyn Objects>,
    pub connection: ArgoConnection,
    pub config: Config,
    pub reporter: Reporter,
}

impl Archiver {
    pub async fn serve(self, unarchived: Arc<Unarchived>) {
        tokio::join!(self.copy_all(&unarchived), self.expire_all());
    }

    async fn copy_all(&self, unarchived: &Unarchived) {
        loop {
            let (mut names, mut again) = (unarchived.take_all().await.into_iter(), Vec::new());
            while let Some(name) = names.next() {
                let Err(trouble) = self.copy(&name).await else { continue };
                again.push(name);
                // An admission rule may refuse one Workflow's label. An outage is the same for all.
                if !matches!(trouble, Trouble::Cluster(tiphys_cluster::Error::Rejected(_))) {
                    again.extend(&mut names);
                }
                self.reporter.report("copying a Workflow to Argo's archive", trouble);
            }
            if !again.is_empty() {
                sleep(TROUBLE_PAUSE).await;
                unarchived.add(again);
            }
        }
    }

    async fn copy(&self, Name { namespace, name }: &Name) -> Result<()> {
        let object = found(self.objects.get(Kind::Workflow, namespace, name).await)?;
        let Some(object) = object.filter(awaits_archiving) else { return Ok(()) };
        let version = object["metadata"]["resourceVersion"].clone();
        let archive = self.config.configured.borrow().argo_archive.clone();
        let stored = match archive.target() {
            Some(database) => self.store(&archive, database, object).await?,
            None => Err("the ConfigMap no longer asks for it".into()),
        };
        if let Err(cause) = &stored {
            tracing::warn!(namespace, workflow = name, cause, "not copied to Argo's archive");
        }
        let label = json!({labels::ARCHIVING_STATUS: stored.is_ok().then_some("Archived")});
        let patch = json!({"metadata": {"resourceVersion": version, "labels": label}});
        match found(self.objects.patch(Kind::Workflow, namespace, name, &patch).await) {
            // The watch will show the change, and whether it still waits.
            Ok(_) | Err(tiphys_cluster::Error::Conflict(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// The inner error says why it can never be stored.
    async fn store(
        &self,
        archive: &ArgoArchive,
        database: &ArgoDatabase,
        mut object: Value,
    ) -> Result<Result<(), String>> {
        object["metadata"]["labels"][labels::ARCHIVING_STATUS] = "Persisted".into();
        let compressed = object["status"].as_object_mut().and_then(|status| status.remove("compressedNodes"));
        let compressed = compressed.as_ref().and_then(Value::as_str).filter(|text| !text.is_empty());
        let nodes = match compressed.map(view::unpack).transpose() {
            Ok(nodes) => nodes,
            Err(cause) => return Ok(Err(cause)),
        };
        let (owner, object, nodes) = (&self.owner(archive), &object, nodes.as_ref().map(|it| it.get()));
        self.connection
            .with(database, |tables| async move { tables.archive(owner, object, nodes).await })
            .await
    }

    async fn expire_all(&self) {
        let mut configured = self.config.configured.clone();
        loop {
            let archive = configured.borrow_and_update().argo_archive.clone();
            if let Err(trouble) = self.expire(&archive).await {
                self.reporter.report("pruning Argo's archive", trouble);
            }
            tokio::select! {
                Ok(()) = configured.changed() => {}
                () = sleep(EXPIRY_POLL) => {}
            }
        }
    }

    async fn expire(&self, archive: &ArgoArchive) -> Result<()> {
        let (Some(database), Some(ttl)) = (archive.target(), archive.ttl) else { return Ok(()) };
        let (owner, before) = (&self.owner(archive), Time::now() - ttl);
        let forget = |tables: tiphys_store::ArgoTables| async move {
            tables.forget(owner, before, MOST_EXPIRED).await
        };
        while self.connection.with(database, forget).await?.map_err(Trouble::ArgoDatabase)? > 0 {}
        Ok(())
    }

    fn owner<'a>(&'a self, archive: &'a ArgoArchive) -> Owner<'a> {
        Owner {
            cluster: &archive.cluster,
            instance_id: self.config.settings.instance_id.as_deref().unwrap_or_default(),
            namespace: self.config.namespace.as_deref(),
        }
    }
}
