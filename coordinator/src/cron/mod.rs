//! CronWorkflows. Each has a task of its own, so one that is invalid or slow holds up no other.
//!
//! Every pass reads its cron afresh. Its children come from one watch on those of all crons, and a pass reads
//! only the ones that [`family`] doubts.

mod child;
mod decide;
mod family;
mod tend;
mod timetable;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use serde_json::Value;
use tiphys_cluster::{Kind, Selection, Watched, found};
use tiphys_engine::Program;
use tiphys_model::{Run, labels};
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use self::child::Child;
pub(crate) use self::decide::Tally;
use self::family::Family;
use self::tend::Tender;
use crate::chores::object::text;
use crate::term::{Term, lock};
use crate::trouble::Result;
use crate::workflows::Name;

/// Passes at once. Thousands of crons may tick on the hour.
const PASSES: usize = 16;

/// By the UID of their cron.
type Families = Arc<Mutex<BTreeMap<String, Family>>>;

struct Followed {
    /// The version of the cron that the watch last showed.
    version: watch::Sender<String>,
    /// One of its children has come, finished or gone.
    children: Arc<Notify>,
    task: AbortOnDropHandle<()>,
}

pub(crate) async fn serve(term: Arc<Term>) {
    let mut crons = term.objects.watch(Kind::CronWorkflow, term.config.selection());
    let any_child = Selection {
        namespace: term.config.namespace.clone(),
        labels: labels::CRON_WORKFLOW.into(),
        ..Selection::default()
    };
    let mut children = term.objects.watch(Kind::Workflow, any_child);
    let places = Arc::new(Semaphore::new(PASSES));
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
                        None => drop(followed.insert(uid.into(), follow(&term, &places, &families, metadata))),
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
                    Watched::Seen(workflow) if let Some(child) = listed_child(&workflow) => {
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

fn follow(term: &Arc<Term>, places: &Arc<Semaphore>, families: &Families, metadata: &Value) -> Followed {
    let name = Name { namespace: text(&metadata["namespace"]).into(), name: text(&metadata["name"]).into() };
    let (version, versions) = watch::channel(String::new());
    let children = Arc::new(Notify::new());
    let tender = Tender::new(term.clone(), name, text(&metadata["uid"]).into(), families.clone());
    let task = AbortOnDropHandle::new(tokio::spawn(tender.run(places.clone(), versions, children.clone())));
    Followed { version, children, task }
}

/// Whether a cron has yet to record this finished Workflow. Were it deleted now, its tick could fire
/// again, or its outcome go uncounted.
pub(crate) async fn still_needs(term: &Term, workflow: &Value) -> Result<bool> {
    let Some(child) = Child::of(workflow) else { return Ok(false) };
    let metadata = &workflow["metadata"];
    let cron = term.objects.get(Kind::CronWorkflow, text(&metadata["namespace"]), &child.cron_name).await;
    let is_listed = listed_child(workflow).is_some();
    Ok(found(cron)?
        .is_some_and(|cron| is_listed && is_ours(term, &cron) && !decide::is_recorded(&cron, &child)))
}

/// A cron knows of a Workflow that it owns and that has its name as a label.
fn listed_child(workflow: &Value) -> Option<Child> {
    Child::of(workflow)
        .filter(|child| workflow["metadata"]["labels"][labels::CRON_WORKFLOW] == child.cron_name)
}

fn is_ours(term: &Term, cron: &Value) -> bool {
    let instance = cron["metadata"]["labels"][labels::INSTANCE_ID].as_str();
    instance == term.config.settings.instance_id.as_deref() && cron["metadata"]["deletionTimestamp"].is_null()
}

/// Kubernetes cannot fence a create, so a leader that was paused just before one may make a tick's
/// Workflow after its successor's has come and gone. The archive tells, and that one never starts.
pub(crate) async fn repeats_a_tick(term: &Term, run: &Run, program: &Program) -> Result<Option<String>> {
    let workflow = &program.spec.source.workflow;
    let epoch =
        workflow["metadata"]["annotations"][labels::FIRED_BY].as_str().and_then(|text| text.parse().ok());
    let is_deposed = run.generation == 0 && epoch.is_some_and(|epoch: i64| epoch < term.leader.epoch().0);
    let Some(tick) = Child::of(workflow).and_then(|child| child.tick).filter(|_| is_deposed) else {
        return Ok(None);
    };
    let message = || {
        format!(
            "this tick of the CronWorkflow has run before. To run it again, leave out the annotation {}",
            labels::FIRED_BY
        )
    };
    Ok(term.store.chores().had_namesake(run, tick).await?.then(message))
}
