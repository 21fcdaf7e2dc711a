//! Tiphys as real processes, with a namespace, a database, a kubelet and a checker of its own.
//!
//! Every method blocks. Tests in one process share one API server and one PostgreSQL.
//!
//! ```no_run
//! # fn test(tiphys: &str, manifest: &str) -> anyhow::Result<()> {
//! use tiphys_loadtest::kubelet::Script;
//! use tiphys_loadtest::stack::Stack;
//!
//! let Some(stack) = Stack::builder(tiphys).workers(2).script(|_| Script::hold()).start() else { return Ok(()) };
//! let name = stack.submit(manifest)?;
//! stack.wait_until("ten pods run", || stack.kubelet().running() == 10)?;
//! stack.worker(0).kill();
//! stack.kubelet().release_all();
//! stack.wait_for_phase(&name, "Succeeded")?;
//! assert_eq!(stack.check()?.pods_ran, 10);
//! # Ok(())
//! # }
//! ```

mod builder;
mod clients;
mod launch;
mod server;
mod writes;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

pub use self::builder::Builder;
use self::builder::{Cluster, Held, Settings};
pub use self::clients::{Mode, Ran};
pub(crate) use self::clients::{clear_settings, use_rest_api};
pub use self::server::{Link, Server};
use self::writes::WriteCounter;
pub use self::writes::Writes;
use crate::api::{Api, pods_path, workflows_path};
use crate::checker::{Checker, Verdict};
use crate::control_plane::{ADMIN, ControlPlane};
use crate::kubelet::Kubelet;
use crate::objects::{Pod, Workflow};
use crate::postgres::Postgres;
use crate::process::{Scratch, poll, tail};

/// How long a test waits for anything. Only a failing test takes this long, so it can suit a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// In every server's `--database-url`. PostgreSQL does not ask for it: it is there to be searched for.
pub const DATABASE_PASSWORD: &str = "never-to-be-shown";

/// Stops all that it started when dropped.
pub struct Stack {
    coordinators: Vec<Server>,
    workers: Vec<Server>,
    checker: Checker,
    cluster: Cluster,
    postgres: Held<Postgres>,
    api: Api,
    namespace: String,
    database_url: String,
    settings: Settings,
    writes: WriteCounter,
    logs: PathBuf,
    scratch: Scratch,
}

impl Stack {
    /// One coordinator and one worker of this `tiphys` binary, and pods that succeed at once.
    pub fn builder(tiphys: impl Into<PathBuf>) -> Builder {
        Builder::new(tiphys.into())
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn database_url(&self) -> &str {
        &self.database_url
    }

    pub fn lease(&self) -> Duration {
        self.settings.lease
    }

    /// The administrator's client.
    pub fn api(&self) -> &Api {
        &self.api
    }

    pub fn checker(&self) -> &Checker {
        &self.checker
    }

    pub fn postgres(&self) -> &Postgres {
        &self.postgres
    }

    /// # Panics
    ///
    /// On the real node.
    pub fn control_plane(&self) -> &ControlPlane {
        let Cluster::Scripted { control_plane, .. } = &self.cluster else {
            panic!("this stack is on the real node")
        };
        control_plane
    }

    /// # Panics
    ///
    /// On the real node.
    pub fn kubelet(&self) -> &Kubelet {
        let Cluster::Scripted { kubelet, .. } = &self.cluster else {
            panic!("this stack is on the real node")
        };
        kubelet
    }

    pub fn coordinators(&self) -> &[Server] {
        &self.coordinators
    }

    pub fn workers(&self) -> &[Server] {
        &self.workers
    }

    pub fn coordinator(&self, index: usize) -> &Server {
        &self.coordinators[index]
    }

    pub fn worker(&self, index: usize) -> &Server {
        &self.workers[index]
    }

    pub fn coordinator_mut(&mut self, index: usize) -> &mut Server {
        &mut self.coordinators[index]
    }

    pub fn worker_mut(&mut self, index: usize) -> &mut Server {
        &mut self.workers[index]
    }

    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        self.coordinators.iter().chain(&self.workers)
    }

    /// Starts one more coordinator, and returns its index.
    pub fn add_coordinator(&mut self) -> Result<usize> {
        let index = self.coordinators.len();
        self.coordinators.push(launch::coordinator(self, index)?);
        Ok(index)
    }

    /// Starts one more worker, and returns its index.
    pub fn add_worker(&mut self) -> Result<usize> {
        let index = self.workers.len();
        self.workers.push(launch::worker(self, index)?);
        Ok(index)
    }

    /// The administrator's kubeconfig file.
    pub fn kubeconfig(&self) -> PathBuf {
        match &self.cluster {
            Cluster::Scripted { control_plane, .. } => control_plane.kubeconfig(ADMIN),
            Cluster::RealNode { kubeconfig, .. } => kubeconfig.clone(),
        }
    }

    /// The administrator's bearer token.
    pub fn token(&self) -> Result<String> {
        let config = launch::read_kubeconfig(&self.kubeconfig())?;
        Ok(config["users"][0]["user"]["token"].as_str().context("the kubeconfig has no token")?.to_owned())
    }

    /// All that the API server has served, less the writes of the kubelet, the checker and [`Stack::api`].
    /// It counts all namespaces, so the stack should have its own control plane.
    pub fn writes(&self) -> Result<Writes> {
        self.writes.count(&self.api)
    }

    /// Runs a statement in this stack's database.
    pub fn sql(&self, statement: &str) -> Result<String> {
        self.postgres.sql(&self.database_url, statement)
    }

    /// Writes a file that lasts as long as the stack, and returns its path: a manifest for a client.
    pub fn file(&self, name: &str, text: &str) -> Result<String> {
        let path = self.scratch.path().join(name);
        std::fs::write(&path, text)?;
        Ok(path.to_string_lossy().into_owned())
    }

    /// Creates every object of a YAML or JSON manifest in this namespace, and returns the last one's name.
    pub fn submit(&self, manifest: &str) -> Result<String> {
        let mut name = None;
        for object in parse_manifest(manifest)? {
            name = Some(self.create(object)?);
        }
        name.context("the manifest is empty")
    }

    /// Creates one object in this namespace, if its kind has namespaces, and returns its name.
    pub fn create(&self, object: Value) -> Result<String> {
        self.create_in(&self.namespace, object)
    }

    /// The same in another namespace.
    pub fn create_in(&self, namespace: &str, mut object: Value) -> Result<String> {
        let (Some(version), Some(kind)) = (object["apiVersion"].as_str(), object["kind"].as_str()) else {
            bail!("an object needs an apiVersion and a kind");
        };
        let group = if version == "v1" { "/api/v1".to_owned() } else { format!("/apis/{version}") };
        let collection = if kind == "Workflow" {
            workflows_path(namespace)
        } else {
            self.collection(namespace, &group, kind)?
        };
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.remove("namespace");
        }
        let made = self.api.create(&collection, &object)?;
        Ok(made["metadata"]["name"].as_str().context("the new object has no name")?.to_owned())
    }

    fn collection(&self, namespace: &str, group: &str, kind: &str) -> Result<String> {
        let served = self.api.get(group)?;
        let resources = served["resources"].as_array().into_iter().flatten();
        let mut named = resources.filter_map(|resource| Some((resource, resource["name"].as_str()?)));
        let found = named.find(|(resource, plural)| resource["kind"] == kind && !plural.contains('/'));
        let (resource, plural) = found.with_context(|| format!("{group} has no kind {kind}"))?;
        Ok(match resource["namespaced"].as_bool() {
            Some(true) => format!("{group}/namespaces/{namespace}/{plural}"),
            _ => format!("{group}/{plural}"),
        })
    }

    /// For [`Api`]'s methods.
    pub fn workflow_path(&self, name: &str) -> String {
        format!("{}/{name}", workflows_path(&self.namespace))
    }

    /// For [`Api`]'s methods.
    pub fn pod_path(&self, name: &str) -> String {
        format!("{}/{name}", pods_path(&self.namespace))
    }

    pub fn workflow(&self, name: &str) -> Result<Workflow> {
        Ok(Workflow::deserialize(self.api.get(&self.workflow_path(name))?)?)
    }

    pub fn workflows(&self) -> Result<Vec<Workflow>> {
        Ok(Vec::deserialize(&self.api.get(&workflows_path(&self.namespace))?["items"])?)
    }

    /// Every pod of the namespace, in one list. [`Kubelet::pods`] and the checker cost less in a loop.
    pub fn pods(&self) -> Result<Vec<Pod>> {
        Ok(Vec::deserialize(&self.api.get(&pods_path(&self.namespace))?["items"])?)
    }

    /// Polls until `probe` gives a value. Its errors count as "not yet". A failure carries the
    /// [`Self::diagnosis`], and comes at once if a server has crashed.
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let answer = poll(what, PATIENCE, || match probe() {
            Ok(Some(value)) => Ok(Some(Ok(value))),
            not_yet => match self.health() {
                Ok(()) => not_yet.map(|_| None),
                Err(trouble) => Ok(Some(Err(anyhow!("while waiting until {what}: {trouble}")))),
            },
        });
        answer.flatten().map_err(|error| anyhow!("{error}\n{}", self.diagnosis()))
    }

    pub fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
        self.wait_for(what, || Ok(holds().then_some(())))
    }

    pub fn wait_for_workflow(
        &self,
        name: &str,
        what: &str,
        holds: impl Fn(&Workflow) -> bool,
    ) -> Result<Workflow> {
        self.wait_for(&format!("{name} {what}"), || Ok(Some(self.workflow(name)?).filter(&holds)))
    }

    /// Fails at once if the workflow ends in another phase.
    pub fn wait_for_phase(&self, name: &str, phase: &str) -> Result<Workflow> {
        let settled = |workflow: &Workflow| workflow.status.phase == phase || workflow.is_finished();
        let workflow = self.wait_for_workflow(name, &format!("is {phase}"), settled)?;
        let actual = &workflow.status.phase;
        ensure!(actual == phase, "{name} ended {actual} before it was {phase}\n{}", self.diagnosis());
        Ok(workflow)
    }

    /// Waits until every server that is up answers `/readyz`.
    pub fn wait_until_ready(&self) -> Result<()> {
        self.wait_until("the servers are ready", || {
            self.servers().filter(|it| it.is_up()).all(Server::is_ready)
        })
    }

    /// Until the workers that are up, and no others, own slots. A worker is ready before that.
    pub fn wait_for_balance(&self) -> Result<()> {
        let up = || self.workers().iter().filter(|worker| worker.is_up());
        self.wait_for("every worker has slots", || {
            let has_slots =
                up().all(|it| it.metrics().is_ok_and(|it| it.sum("tiphys_worker_slots", &[]) > Some(0.0)));
            let owners = self.sql("SELECT count(DISTINCT owner) FROM slots")?;
            Ok((has_slots && owners == up().count().to_string()).then_some(()))
        })
    }

    /// Fails if a promise was broken so far or a server has crashed. Every test should end with it.
    pub fn check(&self) -> Result<Verdict> {
        let verdict = self.checker.verdict()?;
        ensure!(verdict.violations.is_empty(), "{verdict}\n{}", self.diagnosis());
        self.health().with_context(|| self.diagnosis())?;
        Ok(verdict)
    }

    /// Fails if a server has ended without being asked, or the kubelet could not play a script.
    pub fn health(&self) -> Result<()> {
        for server in self.servers() {
            if let Some(status) = server.crash() {
                bail!("{} has crashed ({status})", server.name());
            }
        }
        if let Cluster::Scripted { kubelet, .. } = &self.cluster {
            let problems = kubelet.problems();
            ensure!(problems.is_empty(), "the kubelet reports: {}", problems.join("; "));
        }
        Ok(())
    }

    /// Kills the API server and starts it again after `down`. The stack must have its own control plane.
    ///
    /// That expires every watch. The kubelet stands still until the checker watches again, so that no
    /// pod can run and vanish unseen.
    pub fn restart_api_server(&self, down: Duration) -> Result<()> {
        let Cluster::Scripted { control_plane: Held::Own(control_plane), kubelet } = &self.cluster else {
            bail!("other tests use this API server: build the stack with `own_control_plane`");
        };
        let _paused = kubelet.pause();
        self.checker.catch_up()?;
        self.writes.carry_over(&self.api)?;
        control_plane.kill();
        std::thread::sleep(down);
        control_plane.restart()?;
        self.checker.catch_up()
    }

    /// Kills PostgreSQL and starts it again after `down`. The stack must have its own database.
    pub fn restart_database(&self, down: Duration) -> Result<()> {
        let Held::Own(postgres) = &self.postgres else {
            bail!("other tests use this PostgreSQL: build the stack with `own_database`");
        };
        postgres.kill();
        std::thread::sleep(down);
        postgres.restart()
    }

    pub fn logs(&self) -> &Path {
        &self.logs
    }

    /// What a person needs to understand a failure: Workflows' statuses, unended pods, the ends of the logs.
    pub fn diagnosis(&self) -> String {
        let mut text = String::new();
        self.describe(&mut text).expect("a String takes any text");
        text
    }

    fn describe(&self, out: &mut String) -> std::fmt::Result {
        writeln!(out, "--- {:?}", self.checker.progress())?;
        for Workflow { metadata, status, .. } in
            self.sample::<Workflow>(&workflows_path(&self.namespace), "limit=8")
        {
            writeln!(
                out,
                "--- Workflow {}: {:?} {} {:?}",
                metadata.name, status.phase, status.progress, status.message
            )?;
            let mut nodes: Vec<_> = status.nodes.values().collect();
            nodes.sort_by_key(|node| (node.phase == "Succeeded", &node.name));
            for node in nodes.iter().take(25) {
                writeln!(out, "  {:9} {:9} {} {}", node.phase, node.kind, node.name, node.message)?;
            }
        }
        let unended = "limit=15&fieldSelector=status.phase!%3DSucceeded,status.phase!%3DFailed";
        for pod in self.sample::<Pod>(&pods_path(&self.namespace), unended) {
            let (gated, deleted, node) = (pod.is_gated(), pod.is_deleted(), pod.spec.node_name.is_some());
            writeln!(
                out,
                "--- Pod {}: {} gated={gated} bound={node} deleted={deleted}",
                pod.name(),
                pod.status.phase
            )?;
        }
        self.servers()
            .try_for_each(|server| writeln!(out, "--- {}\n{}", server.name(), tail(server.log(), 25)))
    }

    /// Nothing if the API server is down: the logs are still worth showing.
    fn sample<T: serde::de::DeserializeOwned>(&self, collection: &str, query: &str) -> Vec<T> {
        let page = self.api.get(&format!("{collection}?{query}")).unwrap_or_default();
        page["items"].as_array().into_iter().flatten().filter_map(|item| T::deserialize(item).ok()).collect()
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.diagnosis());
        }
    }
}

/// The objects of a YAML or JSON file.
pub fn parse_manifest(text: &str) -> Result<Vec<Value>> {
    // As kubectl reads it.
    let options = serde_saphyr::options! {
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).context("reading the manifest")?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}
