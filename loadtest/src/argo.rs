//! Runs Argo's own controller on our API server, and plays the parts of it that live in pods.
//!
//! The controller is whatever program the caller names. It listens on every interface and has no flag
//! against that, so it is only started where there is no network: see [`leave_the_network`].

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::api::Api;
use crate::control_plane::{ADMIN, CONTENDER, ControlPlane};
use crate::kubelet::Script;
use crate::objects::{Pod, WORKFLOW_LABEL};
use crate::process::{self, Process, tail};

const GROUP: &str = "/apis/argoproj.io/v1alpha1";

/// The kinds that the controller watches besides those of `deploy/crds`, and whether they have a status.
const KINDS: [(&str, bool); 3] =
    [("WorkflowTaskResult", false), ("WorkflowTaskSet", true), ("WorkflowArtifactGCTask", true)];

#[derive(Clone, Debug)]
pub struct Options {
    /// How long it waits between two looks at one workflow.
    pub requeue: Duration,
    /// Its limit on API requests a second.
    pub qps: u32,
    /// Whether it writes an Event for each change of a node.
    pub node_events: bool,
    /// And as a workflow starts and ends.
    pub workflow_events: bool,
    /// How many ended pods it labels at once.
    pub cleanup_workers: u32,
    /// A PostgreSQL server, for the nodes of a Workflow that is too large for etcd.
    pub offload: Option<SocketAddr>,
}

impl Default for Options {
    /// Argo's own.
    fn default() -> Self {
        Self {
            requeue: Duration::from_secs(10),
            qps: 20,
            node_events: true,
            workflow_events: true,
            cleanup_workers: 4,
            offload: None,
        }
    }
}

/// Stops when dropped.
pub struct Controller {
    process: Process,
    api: Api,
    namespace: String,
    log: std::path::PathBuf,
}

impl Controller {
    /// Starts it for one namespace. Its log and its kubeconfig go in `folder`.
    pub fn start(
        program: &Path,
        cluster: &ControlPlane,
        namespace: &str,
        folder: &Path,
        options: &Options,
    ) -> Result<Self> {
        ensure!(
            !has_network()?,
            "Argo's controller listens on every interface, and this process has a network"
        );
        let api = cluster.api(ADMIN)?;
        install_kinds(&api)?;
        let core = format!("/api/v1/namespaces/{namespace}");
        let named = |name: &str| json!({"metadata": {"name": name}});
        let mut config = named("workflow-controller-configmap");
        for (setting, enabled) in
            [("nodeEvents", options.node_events), ("workflowEvents", options.workflow_events)]
        {
            config["data"][setting] = format!("enabled: {enabled}\n").into();
        }
        if let Some(server) = options.offload {
            let mut secret = named("database");
            secret["stringData"] = json!({"user": "postgres", "password": "unasked"});
            api.create(&format!("{core}/secrets"), &secret)?;
            let postgresql = json!({
                "host": server.ip(), "port": server.port(), "database": "postgres", "tableName": "argo_workflows",
                "userNameSecret": {"name": "database", "key": "user"},
                "passwordSecret": {"name": "database", "key": "password"},
            });
            let persistence = json!({"nodeStatusOffLoad": true, "postgresql": postgresql});
            config["data"]["persistence"] = persistence.to_string().into();
        }
        api.create(&format!("{core}/configmaps"), &config)?;
        // The agent, which makes the requests of `http` steps, is not started without these.
        api.create(&format!("{core}/serviceaccounts"), &named("default"))?;
        api.create(&format!("{core}/secrets"), &named("default.service-account-token"))?;

        let kubeconfig = folder.join("argo.kubeconfig");
        fs::write(&kubeconfig, cluster.kubeconfig_text(CONTENDER, cluster.address(), namespace))?;
        let mut command = Command::new(program);
        command.env_clear().arg("--kubeconfig").arg(kubeconfig);
        command.args(["--namespaced", "--namespace", namespace, "--loglevel", "warn"]);
        command.args([format!("--qps={}", options.qps), format!("--burst={}", options.qps * 3 / 2)]);
        command.arg(format!("--pod-cleanup-workers={}", options.cleanup_workers));
        command.env("LEADER_ELECTION_DISABLE", "true");
        command.envs(env::vars().filter(|(name, _)| ["GOGC", "GOMEMLIMIT"].contains(&name.as_str())));
        command.env("DEFAULT_REQUEUE_TIME", format!("{}ms", options.requeue.as_millis()));
        let log = folder.join("argo.log");
        Ok(Self { process: Process::spawn(&mut command, &log)?, api, namespace: namespace.to_owned(), log })
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Fails if it has ended.
    pub fn health(&mut self) -> Result<()> {
        match self.process.exit_status() {
            Some(status) => bail!("Argo's controller has ended ({status}):\n{}", tail(&self.log, 20)),
            None => Ok(()),
        }
    }

    /// Plays the agent once: gives each waiting `http` step of a workflow the result for its node's id.
    pub fn answer_requests(
        &self,
        workflow: &str,
        mut answer: impl FnMut(&str) -> Option<Value>,
    ) -> Result<()> {
        let path = format!("{GROUP}/namespaces/{}/workflowtasksets/{workflow}", self.namespace);
        // The set comes a moment after its first node.
        let Ok(set) = self.api.get(&path) else { return Ok(()) };
        let asked = set["spec"]["tasks"].as_object().into_iter().flat_map(Map::keys);
        let open = asked.filter(|id| set["status"]["nodes"][id].is_null());
        let nodes: Map<_, _> = open.filter_map(|id| Some((id.clone(), answer(id)?))).collect();
        if !nodes.is_empty() {
            self.api.patch(&format!("{path}/status"), &json!({"status": {"nodes": nodes}}))?;
        }
        Ok(())
    }
}

fn install_kinds(api: &Api) -> Result<()> {
    for (kind, has_status) in KINDS {
        let plural = format!("{}s", kind.to_lowercase());
        let served = || api.get(&format!("{GROUP}/{plural}?limit=1"));
        if served().is_ok() {
            continue;
        }
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let subresources = if has_status { json!({"status": {}}) } else { json!({}) };
        let version = json!({
            "name": "v1alpha1", "served": true, "storage": true,
            "schema": {"openAPIV3Schema": schema}, "subresources": subresources,
        });
        let names = json!({"kind": kind, "plural": plural});
        let spec =
            json!({"group": "argoproj.io", "scope": "Namespaced", "names": names, "versions": [version]});
        let crd = json!({"metadata": {"name": format!("{plural}.argoproj.io")}, "spec": spec});
        api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd)?;
        process::until_ok(served)?;
    }
    Ok(())
}

/// Adds what Argo's sidecar would write to the script of one of Argo's pods. `value` gives an output
/// parameter by its name, and the `result`. `None` is a file that was not written.
pub fn with_sidecar(pod: &Pod, script: Script, value: impl Fn(&str) -> Option<String>) -> Script {
    let Some(id) = pod.metadata.annotations.get("workflows.argoproj.io/node-id") else {
        let component = pod.metadata.labels.get("workflows.argoproj.io/component");
        return if component.is_some_and(|it| it == "agent") { Script::hold() } else { script };
    };
    let template: Value =
        pod.instruction("ARGO_TEMPLATE").and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let mut outputs = Value::Object(template["outputs"].as_object().cloned().unwrap_or_default());
    for parameter in items(&mut outputs, "parameters").filter(|it| it["valueFrom"].is_object()) {
        let written = value(parameter["name"].as_str().unwrap_or_default());
        // The sidecar gives up at the first one that is missing.
        let Some(value) = written.as_deref().or(parameter["valueFrom"]["default"].as_str()) else { break };
        parameter["value"] = value.into();
    }
    let archive = &template["archiveLocation"];
    let (kind, field) = if archive["azure"].is_object() { ("azure", "blob") } else { ("s3", "key") };
    let folder = archive[kind][field].as_str().unwrap_or_default();
    for artifact in items(&mut outputs, "artifacts") {
        let has_key = |kind: &str| ["key", "blob", "url"].iter().any(|key| artifact[kind][key].is_string());
        if !["s3", "gcs", "azure", "http"].into_iter().any(has_key) {
            artifact[kind] = json!({field: format!("{folder}/{}", file_name(artifact))});
        }
    }
    if template["archiveLocation"]["archiveLogs"] == true {
        let logs = json!({"name": "main-logs", kind: {field: format!("{folder}/main.log")}});
        outputs["artifacts"] = items(&mut outputs, "artifacts").map(Value::take).chain([logs]).collect();
    }
    if pod.instruction("ARGO_INCLUDE_SCRIPT_OUTPUT") == Some("true") || template["data"].is_object() {
        outputs["result"] = value("result").unwrap_or_default().into();
    }
    let labels =
        json!({WORKFLOW_LABEL: pod.workflow(), "workflows.argoproj.io/report-outputs-completed": "true"});
    let result = json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "WorkflowTaskResult",
        "metadata": {"name": id, "labels": labels},
        "outputs": outputs,
    });
    let collection = format!("{GROUP}/namespaces/{}/workflowtaskresults", pod.metadata.namespace);
    Script { creates: Some((collection, result)), ..script }
}

fn file_name(artifact: &Value) -> String {
    let text = |field: &str| artifact[field].as_str().unwrap_or_default();
    if artifact["archive"]["none"].is_object() {
        return text("path").trim_end_matches('/').rsplit('/').next().unwrap_or_default().into();
    }
    format!("{}.{}", text("name"), if artifact["archive"]["zip"].is_object() { "zip" } else { "tgz" })
}

fn items<'a>(object: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Returns at once if this process has only loopback. Otherwise it becomes itself again, with the same
/// arguments, in a new network namespace. So call it before anything else.
pub fn leave_the_network() -> Result<()> {
    if !has_network()? {
        return Ok(());
    }
    let mut command = Command::new("unshare");
    if !nix::unistd::geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
    Err(command.arg(env::current_exe()?).args(env::args_os().skip(1)).exec()).context("running unshare")
}

fn has_network() -> Result<bool> {
    let routes = fs::read_to_string("/proc/self/net/route").context("reading the routes")?;
    // The file is missing where IPv6 is off.
    let addresses = fs::read_to_string("/proc/self/net/if_inet6").unwrap_or_default();
    Ok(routes.lines().count() > 1 || addresses.lines().any(|line| !line.ends_with(" lo")))
}
