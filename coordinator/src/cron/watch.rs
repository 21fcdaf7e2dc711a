//! Following the CronWorkflows and their children, and giving each cron its task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use serde_json::Value;
use tiphys_cluster::{Kind, Selection, Watched};
use tiphys_model::labels;
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use super::child::Child;
use super::family::{self, Families, Family};
use super::reconcile::{CronClient, CronReconciler};
use crate::mutex::lock;
use crate::name::Name;
use crate::objects::text;

/// Passes at once. Thousands of crons may tick on the hour, and each request of theirs that is in flight
/// slows those of other Workflows.
const PASSES: usize = 8;

struct Followed {
    /// The version of the cron that the watch last showed.
    version: watch::Sender<String>,
    /// One of its children has come, finished or gone.
    children: Arc<Notify>,
    task: AbortOnDropHandle<()>,
}

pub(crate) async fn serve(client: Arc<CronClient>, selection: Selection) {
    let any_child = Selection {
        namespace: selection.namespace.clone(),
        labels: labels::CRON_WORKFLOW.into(),
        ..Selection::default()
    };
    let mut crons = client.objects.watch(Kind::CronWorkflow, selection);
    let mut children = client.objects.watch(Kind::Workflow, any_child);
    let permits = Arc::new(Semaphore::new(PASSES));
    let families = Families::default();
    // By UID, as is the set.
    let mut followed = BTreeMap::<String, Followed>::new();
    let mut unlisted = BTreeSet::new();
    // The UIDs of the children that the list under way has shown.
    let (mut listed, mut has_listed) = (None::<BTreeSet<String>>, false);
    loop {
        tokio::select! {
            // A pass must know of the children that the last leader left unrecorded.
            Some(event) = crons.next(), if has_listed => match event {
                Watched::ListStarted => unlisted = followed.keys().cloned().collect(),
                Watched::Seen(cron) => {
                    let (metadata, uid) = (&cron["metadata"], text(&cron["metadata"]["uid"]));
                    unlisted.remove(uid);
                    match followed.get(uid).filter(|known| !known.task.is_finished()) {
                        Some(known) => drop(known.version.send(text(&metadata["resourceVersion"]).into())),
                        None => drop(followed.insert(uid.into(), follow(&client, &permits, &families, metadata))),
                    }
                }
                Watched::Left(cron) => drop(followed.remove(text(&cron["metadata"]["uid"]))),
                Watched::ListEnded => followed.retain(|uid, _| !unlisted.contains(uid)),
            },
            Some(event) = children.next() => {
                let mut families = lock(&families);
                let concerned = match event {
                    Watched::ListStarted => {
                        listed = Some(BTreeSet::new());
                        None
                    }
                    Watched::Seen(workflow) if let Some(child) = Child::listed(&workflow) => {
                        if let Some(listed) = &mut listed {
                            listed.insert(child.uid.clone());
                        }
                        let uid = child.cron_uid.clone();
                        family::see(families.entry(uid.clone()).or_default(), child).then_some(uid)
                    }
                    Watched::Seen(workflow) | Watched::Left(workflow) => forget(&mut families, &workflow),
                    Watched::ListEnded => {
                        let listed = listed.take().unwrap_or_default();
                        families.values_mut().for_each(|family| family.retain(|_, child| listed.contains(&child.uid)));
                        families.retain(|_, family| !family.is_empty());
                        followed.values().for_each(|cron| cron.children.notify_one());
                        has_listed = true;
                        None
                    }
                };
                if let Some(cron) = concerned.and_then(|uid| followed.get(&uid)) {
                    cron.children.notify_one();
                }
            }
            else => return,
        }
    }
}

/// Returns the UID of the cron that had this Workflow. One that was orphaned no longer says which that was.
fn forget(families: &mut BTreeMap<String, Family>, workflow: &Value) -> Option<String> {
    let (name, uid) = (text(&workflow["metadata"]["name"]), text(&workflow["metadata"]["uid"]));
    let has_it = |family: &Family| family.get(name).is_some_and(|child| child.uid == uid);
    let cron = match Child::of(workflow) {
        Some(child) => child.cron_uid,
        None => families.iter().find(|(_, family)| has_it(family))?.0.clone(),
    };
    let family = families.get_mut(&cron).filter(|family| has_it(family))?;
    family.remove(name);
    if family.is_empty() {
        families.remove(&cron);
    }
    Some(cron)
}

fn follow(
    client: &Arc<CronClient>,
    permits: &Arc<Semaphore>,
    families: &Families,
    metadata: &Value,
) -> Followed {
    let name = Name { namespace: text(&metadata["namespace"]).into(), name: text(&metadata["name"]).into() };
    let (version, versions) = watch::channel(String::new());
    let children = Arc::new(Notify::new());
    let reconciler =
        CronReconciler::new(client.clone(), name, text(&metadata["uid"]).into(), families.clone());
    let task =
        AbortOnDropHandle::new(tokio::spawn(reconciler.run(permits.clone(), versions, children.clone())));
    Followed { version, children, task }
}
