//! Pods that run nothing, and end the moment they are started: with success, unless their annotations
//! script another outcome. A daemon waits to be deleted.
//!
//! They live in the memory of the worker that owns their slot. Each change is also one line in the
//! slot's journal, which the next owner reads: to the engine a pod that vanished is an error.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tiphys_cluster::{DeletePod, Error, LogOptions, Logs, NewPod, PodFilter, Pods, Result, Watch, Watched};
use tiphys_model::exec::{Direction, Report};
use tiphys_model::pod::{Condition, Container, ContainerState, Deletion, PodPhase, PodRef, PodView};
use tiphys_model::{Parameter, Slot, Time, Values, exec, labels};
use tiphys_store::Store;
use tokio::sync::Semaphore;

use crate::files::{making_folders, trouble};
use crate::{NODE_NAME, POD_IP, StateDir, list, pods, text};

pub(crate) const UID_PREFIX: &str = "simulated-";
/// As much as Kubernetes keeps of a termination message.
const MESSAGE_BYTES: usize = 4096;
/// Several times the pods that a run has in flight, and a few megabytes.
const RELEASED_PODS: usize = 20_000;
/// Half of the store's connections, which the worker shares. A thousand uploads would otherwise queue for
/// them ahead of every commit.
const UPLOADS_AT_ONCE: usize = 4;

pub struct SimulatedPods {
    store: Store,
    uploads: Semaphore,
    world: Mutex<World>,
}

/// Namespace and name.
type Name = (String, String);

#[derive(Clone, Serialize, Deserialize)]
struct Pod {
    pod_id: String,
    database: String,
    containers: Vec<String>,
    /// It runs until it is deleted.
    daemon: bool,
    /// What `main` leaves as its termination message.
    message: Option<String>,
    exit_code: u8,
    #[serde(skip)]
    slot: Slot,
    #[serde(skip)]
    started: Option<Time>,
    #[serde(skip)]
    deleted: Option<Time>,
}

#[derive(Serialize, Deserialize)]
enum Change {
    Created(Pod),
    Started(Time),
    Deleted(Time),
    /// It is forgotten too, at once or soon, so that memory follows the pods in flight.
    Released,
}

struct World {
    folder: PathBuf,
    /// Begins each line that this process writes, so that it can skip them.
    author: String,
    pods: HashMap<Name, Pod>,
    /// The latest released pods that have other containers than `main`, the newest last. A worker asks
    /// for the logs of a containerSet's members after the release.
    released: VecDeque<(Name, Pod)>,
    journals: HashMap<Slot, File>,
    /// How far each journal has been read.
    offsets: HashMap<Slot, u64>,
    /// Unbounded, but a pod makes three events, and the engine bounds the pods in flight.
    watchers: Vec<(PodFilter, UnboundedSender<Watched<PodView>>)>,
}

impl SimulatedPods {
    pub fn new(state: &StateDir, store: Store) -> Self {
        let world = World {
            folder: state.simulated(),
            author: format!("{:08x}", uuid::Uuid::new_v4().as_fields().0),
            pods: HashMap::new(),
            released: VecDeque::new(),
            journals: HashMap::new(),
            offsets: HashMap::new(),
            watchers: Vec::new(),
        };
        Self { store, uploads: Semaphore::new(UPLOADS_AT_ONCE), world: Mutex::new(world) }
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Uploads a long report, as the executor would. A pod's message is copied into its journal and each event.
    async fn deliver(&self, manifest: &Value, message: Option<String>) -> Result<Option<String>> {
        let long = message.as_deref().filter(|message| message.len() > MESSAGE_BYTES);
        // A message is a mark, and then the report's JSON.
        let report = long.and_then(|message| message.get(message.find('{')?..));
        let Some((report, pod_id)) = report.zip(pods::pod_id(manifest)) else { return Ok(message) };
        let _permit = self.uploads.acquire().await;
        let stored = self.store.parcels().put(&pod_id, Direction::Upload, report.as_bytes()).await;
        stored.map_err(|cause| Error::Unavailable(cause.to_string()))?;
        Ok(Some(Report { uploaded: true, ..Report::default() }.to_message()))
    }

    fn change(
        &self,
        namespace: &str,
        pod: &PodRef,
        decide: impl FnOnce(&Pod) -> Result<Change>,
    ) -> Result<()> {
        let (mut world, name) = (self.world(), (namespace.to_owned(), pod.name.clone()));
        let known = world.find(&name)?;
        if known.uid() != pod.uid {
            return Err(Error::Conflict(format!("pod {:?} has another uid", pod.name)));
        }
        let (slot, change) = (known.slot, decide(known)?);
        world.commit(slot, name, change).map(drop)
    }
}

#[async_trait]
impl Pods for SimulatedPods {
    async fn create(&self, namespace: &str, manifest: &Value, slot: Slot, database: &str) -> Result<NewPod> {
        let download = pods::download(&self.store, manifest).await?;
        let (outputs, exit_code) = script(&manifest["metadata"]["annotations"]).map_err(Error::Rejected)?;
        let message = exec::simulated_message(manifest, download.as_deref(), &outputs);
        drop((download, outputs));
        let message = self.deliver(manifest, message).await?;
        let pod = Pod {
            pod_id: text(&manifest["metadata"]["annotations"][labels::ATTEMPT]).into(),
            database: database.into(),
            containers: list(&manifest["spec"]["containers"])
                .iter()
                .map(|c| text(&c["name"]).into())
                .collect(),
            daemon: manifest["metadata"]["annotations"][labels::DAEMON] == "true",
            message,
            exit_code,
            slot,
            started: None,
            deleted: None,
        };
        let name = (namespace.to_owned(), text(&manifest["metadata"]["name"]).to_owned());
        let mut world = self.world();
        if world.pods.contains_key(&name) {
            return Err(Error::AlreadyExists(format!("pods {:?} already exists", name.1)));
        }
        world.commit(slot, name, Change::Created(pod)).map(NewPod::from)
    }

    async fn get(&self, namespace: &str, name: &str) -> Result<PodView> {
        let name = (namespace.to_owned(), name.to_owned());
        let mut world = self.world();
        match world.find(&name) {
            Err(missing @ Error::NotFound(_)) => {
                let (_, pod) = world.released.iter().rfind(|(its, _)| *its == name).ok_or(missing)?;
                Ok(PodView { tracked: false, slot: None, ..pod.view(&name) })
            }
            found => Ok(found?.view(&name)),
        }
    }

    async fn start(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.change(namespace, pod, |_| Ok(Change::Started(Time::now())))
    }

    async fn expire(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        // It has no log to keep.
        self.delete(namespace, pod, DeletePod::default()).await
    }

    async fn release(&self, namespace: &str, pod: &PodRef) -> Result<()> {
        self.change(namespace, pod, |_| Ok(Change::Released))
    }

    async fn delete(&self, namespace: &str, pod: &PodRef, options: DeletePod) -> Result<()> {
        self.change(namespace, pod, |known| match options.resource_version {
            Some(version) if version != known.version() => {
                Err(Error::Conflict(format!("pod {:?} has changed", pod.name)))
            }
            _ => Ok(Change::Deleted(Time::now())),
        })
    }

    fn watch(&self, filter: PodFilter) -> Watch<PodView> {
        let mut world = self.world();
        for slot in &filter.slots {
            if let Err(error) = world.catch_up(*slot) {
                // The pods that it misses are asked for one by one, which fails visibly.
                tracing::warn!(%error, "cannot read the simulated pods of a slot");
            }
        }
        let views = world.pods.iter().map(|(name, pod)| pod.view(name));
        let members: Vec<_> = views.filter(|pod| filter.matches(pod)).map(Watched::Seen).collect();
        let (sender, events) = unbounded();
        world.watchers.push((filter, sender));
        let listed = [Watched::ListStarted].into_iter().chain(members).chain([Watched::ListEnded]);
        stream::iter(listed).chain(events).chain(stream::pending()).boxed()
    }

    async fn logs(&self, _: &str, _: &str, _: LogOptions) -> Result<Logs> {
        Ok(stream::empty().boxed())
    }
}

/// The outputs and the exit code that a pod's annotations give it.
fn script(annotations: &Value) -> Result<(Values, u8), String> {
    let exit_code = annotations[labels::SIMULATED_EXIT_CODE].as_str().unwrap_or("0");
    let exit_code = (exit_code.trim().parse()).map_err(|_| {
        format!("{}: '{exit_code}' is not a number from 0 to 255", labels::SIMULATED_EXIT_CODE)
    })?;
    let parameters: Map<_, _> =
        serde_json::from_str(annotations[labels::SIMULATED_PARAMETERS].as_str().unwrap_or("{}"))
            .map_err(|error| format!("{}: not a JSON object: {error}", labels::SIMULATED_PARAMETERS))?;
    let parameter = |(name, value)| match value {
        Value::String(value) => Parameter::new(name, value),
        other => Parameter::new(name, other.to_string()),
    };
    let parameters = parameters.into_iter().map(parameter).collect();
    let result = annotations[labels::SIMULATED_RESULT].as_str().map(Into::into);
    Ok((Values { parameters, result, ..Values::default() }, exit_code))
}

impl World {
    fn journal(&self, slot: Slot) -> PathBuf {
        self.folder.join(slot.to_string())
    }

    /// A name does not tell its slot, so a miss reads every journal.
    fn find(&mut self, name: &Name) -> Result<&Pod> {
        if !self.pods.contains_key(name) {
            for slot in 0..tiphys_store::SLOTS {
                self.catch_up(Slot(slot))?;
            }
        }
        self.pods.get(name).ok_or_else(|| Error::NotFound(format!("pods {:?} not found", name.1)))
    }

    fn commit(&mut self, slot: Slot, name: Name, change: Change) -> Result<PodView> {
        self.append(slot, &name, &change).map_err(|cause| trouble(&self.journal(slot), cause))?;
        let released = matches!(change, Change::Released);
        let view = self.apply(slot, name, change).unwrap_or_default();
        self.watchers.retain(|(filter, sender)| {
            let event = if released { Watched::Left } else { Watched::Seen };
            !sender.is_closed()
                && (!filter.matches(&view) || sender.unbounded_send(event(view.clone())).is_ok())
        });
        Ok(view)
    }

    fn append(&mut self, slot: Slot, name: &Name, change: &Change) -> io::Result<()> {
        let journal = match self.journals.entry(slot) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(closed) => {
                let path = self.folder.join(slot.to_string());
                closed
                    .insert(making_folders(&path, || File::options().create(true).append(true).open(&path))?)
            }
        };
        // The first line break ends a line that a dying writer left unfinished.
        let mut line = format!("\n{}", self.author).into_bytes();
        serde_json::to_writer(&mut line, &(name, change))?;
        line.push(b'\n');
        journal.write_all(&line)
    }

    fn apply(&mut self, slot: Slot, name: Name, change: Change) -> Option<PodView> {
        match change {
            Change::Created(pod) => _ = self.pods.entry(name.clone()).or_insert(Pod { slot, ..pod }),
            Change::Started(at) => {
                let pod = self.pods.get_mut(&name)?;
                pod.started = pod.started.or(pod.deleted.is_none().then_some(at));
            }
            Change::Deleted(at) => _ = self.pods.get_mut(&name)?.deleted.get_or_insert(at),
            Change::Released => {
                let pod = self.pods.remove(&name)?;
                let view = pod.view(&name);
                if pod.deleted.is_none() && pod.containers.iter().any(|each| each != exec::MAIN_CONTAINER) {
                    if self.released.len() == RELEASED_PODS {
                        self.released.pop_front();
                    }
                    self.released.push_back((name, Pod { message: None, ..pod }));
                }
                return Some(view);
            }
        }
        self.pods.get(&name).map(|pod| pod.view(&name))
    }

    /// Takes in what other processes have done to a slot's pods.
    fn catch_up(&mut self, slot: Slot) -> Result<()> {
        let (path, mut offset) = (self.journal(slot), self.offsets.get(&slot).copied().unwrap_or(0));
        let mut read = || {
            match fs::metadata(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
                Ok(journal) if journal.len() == offset => return Ok(()),
                other => _ = other?,
            }
            let mut journal = BufReader::new(File::open(&path)?);
            journal.seek(SeekFrom::Start(offset))?;
            let mut line = Vec::new();
            while journal.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                offset += line.len() as u64;
                if let Some((author, entry)) = line.split_at_checked(self.author.len())
                    && author != self.author.as_bytes()
                    && let Ok((name, change)) = serde_json::from_slice(entry)
                {
                    self.apply(slot, name, change);
                }
                line.clear();
            }
            Ok(())
        };
        let result = read();
        self.offsets.insert(slot, offset);
        result.map_err(|cause| trouble(&path, cause))
    }
}

impl Pod {
    /// Follows from the attempt, so that a slot's old and new owner, who may both create it, agree.
    fn uid(&self) -> String {
        format!("{UID_PREFIX}{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.pod_id))
    }

    fn version(&self) -> String {
        (1 + u8::from(self.started.is_some()) + u8::from(self.deleted.is_some())).to_string()
    }

    fn view(&self, (namespace, name): &Name) -> PodView {
        let gated = PodView {
            namespace: namespace.clone(),
            name: name.clone(),
            uid: self.uid(),
            resource_version: self.version(),
            id: self.pod_id.parse().ok(),
            slot: Some(self.slot),
            database: Some(self.database.clone()),
            gated: true,
            tracked: true,
            deletion: self.deleted.map(|at| Deletion { at, grace_seconds: 0 }),
            ..PodView::default()
        };
        let Some(at) = self.started else { return gated };
        let ended = if self.daemon { self.deleted } else { Some(at) };
        let (end, reason) = if self.exit_code == 0 {
            (PodPhase::Succeeded, "Completed")
        } else {
            (PodPhase::Failed, "Error")
        };
        let container = |name: &String| Container {
            name: name.clone(),
            ready: ended.is_none(),
            restart_count: 0,
            known_to_runtime: true,
            state: match ended {
                None => ContainerState::Running { started_at: Some(at) },
                Some(_) => ContainerState::Terminated {
                    exit_code: self.exit_code.into(),
                    reason: Some(reason.into()),
                    message: if name == exec::MAIN_CONTAINER { self.message.clone() } else { None },
                    started_at: Some(at),
                    finished_at: ended,
                },
            },
        };
        let ready = || Condition { kind: "Ready".into(), status: true, ..Condition::default() };
        PodView {
            gated: false,
            node_name: Some(NODE_NAME.into()),
            phase: if ended.is_some() { end } else { PodPhase::Running },
            ip: Some(POD_IP.into()),
            start_time: Some(at),
            conditions: ended.is_none().then(ready).into_iter().collect(),
            containers: self.containers.iter().map(container).collect(),
            ..gated
        }
    }
}
