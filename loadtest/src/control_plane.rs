//! A real etcd and kube-apiserver on loopback, with the CRDs of `deploy/crds`.
//!
//! Nothing else of Kubernetes runs unless a test asks for it. Every method but
//! [`ControlPlane::client`] blocks, so that it works in a static's initializer and in any runtime.
//!
//! ```no_run
//! # async fn test() {
//! use tiphys_loadtest::control_plane::{ADMIN, ControlPlane};
//!
//! let Some(cluster) = ControlPlane::shared() else { return };
//! let namespace = cluster.create_namespace().unwrap();
//! let client = cluster.client(ADMIN).await.unwrap();
//! # }
//! ```

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::api::{Api, connect};
use crate::ports::Port;
use crate::process::{self, Process, Scratch};
use crate::runtime::lock;
use crate::tools;

/// The users that may do anything.
pub const ADMIN: &str = "admin";
pub const CONTROLLER: &str = "controller";
/// May do anything too, but through a role: nothing can throttle the two above.
pub const CONTENDER: &str = "contender";
/// Users with a valid token and no rights, until a test binds a role to them.
pub const UNPRIVILEGED: [&str; 4] = ["reader", "writer", "operator", "stranger"];

pub(crate) const FLOW_SCHEMAS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas";

const PROGRAMS: [&str; 3] = ["etcd", "kube-apiserver", "openssl"];

const CRDS: [&str; 4] = [
    include_str!("../../deploy/crds/clusterworkflowtemplates.yaml"),
    include_str!("../../deploy/crds/cronworkflows.yaml"),
    include_str!("../../deploy/crds/workflows.yaml"),
    include_str!("../../deploy/crds/workflowtemplates.yaml"),
];

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The API server's `GOMEMLIMIT`, such as `11GiB`.
    pub memory_limit: Option<String>,
}

/// Stops when dropped, or when this process dies.
#[derive(Debug)]
pub struct ControlPlane {
    api_server: Mutex<Option<Process>>,
    etcd: Process,
    options: Options,
    secret: String,
    api_port: Port,
    etcd_ports: [Port; 2],
    namespaces: AtomicU32,
    scratch: Scratch,
}

impl ControlPlane {
    /// One cluster for all the tests of this process that do not restart it. `None` skips the test.
    pub fn shared() -> Option<&'static Self> {
        static SHARED: OnceLock<ControlPlane> = OnceLock::new();
        installed().then(|| SHARED.get_or_init(|| Self::start().expect("the control plane starts")))
    }

    /// A cluster for this test alone. `None` skips the test.
    pub fn for_test() -> Option<Self> {
        installed().then(|| Self::start().expect("the control plane starts"))
    }

    pub fn start() -> Result<Self> {
        Self::start_with(Options::default())
    }

    pub fn start_with(options: Options) -> Result<Self> {
        let scratch = Scratch::in_memory("control-plane")?;
        let etcd_ports = [Port::reserve()?, Port::reserve()?];
        let cluster = Self {
            api_server: Mutex::new(None),
            etcd: start_etcd(scratch.path(), &etcd_ports).context("starting etcd")?,
            options,
            secret: uuid::Uuid::new_v4().simple().to_string(),
            api_port: Port::reserve()?,
            etcd_ports,
            namespaces: AtomicU32::new(0),
            scratch,
        };
        cluster.write_credentials()?;
        cluster.launch()?;
        install_crds(&cluster.api(ADMIN)?)?;
        cluster.admit_contender()?;
        Ok(cluster)
    }

    pub fn address(&self) -> SocketAddr {
        self.api_port.address()
    }

    /// The PEM file that the API server's certificate is checked against.
    pub fn certificate_authority(&self) -> PathBuf {
        self.dir().join("certs/apiserver.crt")
    }

    pub fn token(&self, user: &str) -> String {
        format!("{user}-{}", self.secret)
    }

    /// The kubeconfig file of a user. Its namespace is `default`.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.dir().join(format!("{user}.kubeconfig"))
    }

    /// A kubeconfig's text. `server` is [`Self::address`], or a TCP proxy to it on 127.0.0.1.
    pub fn kubeconfig_text(&self, user: &str, server: SocketAddr, namespace: &str) -> String {
        let cluster = json!({
            "server": format!("https://{server}"),
            "certificate-authority": self.certificate_authority(),
        });
        let context = json!({"cluster": "local", "user": user, "namespace": namespace});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self.token(user)}}],
            "contexts": [{"name": "local", "context": context}],
        });
        format!("{config:#}\n")
    }

    /// A client that belongs to the current runtime, so tests cannot share one.
    pub async fn client(&self, user: &str) -> Result<kube::Client> {
        connect(&self.kubeconfig(user)).await
    }

    /// A blocking client.
    pub fn api(&self, user: &str) -> Result<Api> {
        Api::connect(&self.kubeconfig(user))
    }

    /// Runs `kubectl` as [`ADMIN`] and returns what it printed.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut kubectl = Command::new(tools::locate("kubectl")?);
        kubectl.env("KUBECONFIG", self.kubeconfig(ADMIN)).env("KUBECACHEDIR", self.dir().join("cache"));
        tools::output(kubectl.args(arguments))
    }

    /// Makes a namespace with a new name, and returns that.
    pub fn create_namespace(&self) -> Result<String> {
        let name = format!("test-{}", self.namespaces.fetch_add(1, Ordering::Relaxed));
        self.request(Method::POST, "/api/v1/namespaces", Some(&json!({"metadata": {"name": name}})))?;
        Ok(name)
    }

    /// Sends one request as [`ADMIN`] and returns the body of its successful reply.
    pub fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String> {
        self.api(ADMIN)?.request(method, path, body)
    }

    /// `kill -9` of the API server. etcd runs on.
    pub fn kill(&self) {
        self.api_server().take();
    }

    /// Kills the API server if it runs, then starts it on the same port and data. Watches expire.
    pub fn restart(&self) -> Result<()> {
        self.kill();
        self.launch()?;
        let api = self.api(ADMIN)?;
        process::until_ok(|| crds_served(&api))
    }

    fn launch(&self) -> Result<()> {
        let mut server = Process::spawn(&mut self.api_server_command()?, &self.log())?;
        let ready = || {
            TcpStream::connect(self.address())?;
            self.request(Method::GET, "/readyz", None)?;
            self.request(Method::GET, "/api/v1/namespaces/default", None).map(drop)
        };
        server.wait_until_ready(ready).context("starting kube-apiserver")?;
        *self.api_server() = Some(server);
        Ok(())
    }

    /// Runs some of Kubernetes' own controllers until the result is dropped, such as `namespace`,
    /// `resourcequota` and `garbagecollector`. They act on every namespace, and so on other tests.
    pub fn start_controllers(&self, controllers: &[&str]) -> Result<Process> {
        let mut command = Command::new(tools::locate("kube-controller-manager")?);
        command.args([
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=100000",
            "--kube-api-burst=100000",
        ]);
        command.arg(format!("--controllers={}", controllers.join(",")));
        command.arg("--kubeconfig").arg(self.kubeconfig(ADMIN));
        Process::spawn(&mut command, &self.dir().join("kube-controller-manager.log"))
    }

    /// The id of the API server's process, while it runs.
    pub fn api_server_id(&self) -> Option<u32> {
        self.api_server().as_ref().map(Process::id)
    }

    pub fn etcd_id(&self) -> u32 {
        self.etcd.id()
    }

    /// The API server's log.
    pub fn log(&self) -> PathBuf {
        self.dir().join("kube-apiserver.log")
    }

    fn dir(&self) -> &Path {
        self.scratch.path()
    }

    fn write_credentials(&self) -> Result<()> {
        let masters = [ADMIN, CONTROLLER].map(|user| (user, ",system:masters"));
        let others = UNPRIVILEGED.into_iter().chain([CONTENDER]);
        let mut tokens = String::new();
        for (user, groups) in masters.into_iter().chain(others.map(|user| (user, ""))) {
            tokens += &format!("{},{user},{user}{groups}\n", self.token(user));
            fs::write(self.kubeconfig(user), self.kubeconfig_text(user, self.address(), "default"))?;
        }
        fs::write(self.dir().join("tokens.csv"), tokens)?;
        let mut openssl = Command::new(tools::locate("openssl")?);
        let key = tools::output(openssl.args(["ecparam", "-genkey", "-noout", "-name", "prime256v1"]))?;
        Ok(fs::write(self.dir().join("service-account.key"), key)?)
    }

    /// Gives it all rights and no limit on its requests in flight, so that benchmarks measure no queue.
    fn admit_contender(&self) -> Result<()> {
        let (admin, contender) = (self.api(ADMIN)?, self.api(CONTENDER)?);
        admin.create(FLOW_SCHEMAS, &flow_schema(CONTENDER, &[CONTENDER], "*", "exempt", 500))?;
        let binding = json!({
            "metadata": {"name": CONTENDER},
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "User", "name": CONTENDER}],
        });
        admin.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding)?;
        process::until_ok(|| contender.get("/api/v1/namespaces/default").map(drop))
    }

    fn api_server_command(&self) -> Result<Command> {
        let mut command = Command::new(tools::locate("kube-apiserver")?);
        command
            .current_dir(self.dir())
            .arg(format!("--etcd-servers=http://{}", self.etcd_ports[0].address()))
            .arg(format!("--secure-port={}", self.api_port.number()))
            .args([
                "--etcd-compaction-interval=1m",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--cert-dir=certs",
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/24",
                "--token-auth-file=tokens.csv",
                "--authorization-mode=RBAC",
                // No controller makes the default service account that this plugin asks for.
                "--disable-admission-plugins=ServiceAccount",
                // With it, a watch that names no version fails on etcd before 3.4.31. Argo's watches name none.
                "--feature-gates=WatchList=false",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=service-account.key",
                "--service-account-signing-key-file=service-account.key",
            ])
            .envs(self.options.memory_limit.iter().map(|limit| ("GOMEMLIMIT", limit)));
        Ok(command)
    }

    fn api_server(&self) -> MutexGuard<'_, Option<Process>> {
        lock(&self.api_server)
    }
}

/// Sends some users' requests in a namespace, or in all (`*`), to a priority level. The lowest rank wins.
pub(crate) fn flow_schema(name: &str, users: &[&str], namespace: &str, level: &str, rank: u32) -> Value {
    let resources = json!({
        "verbs": ["*"], "apiGroups": ["*"], "resources": ["*"],
        "namespaces": [namespace], "clusterScope": namespace == "*",
    });
    let subjects: Vec<_> = users.iter().map(|user| json!({"kind": "User", "user": {"name": user}})).collect();
    let rule = json!({"subjects": subjects, "resourceRules": [resources]});
    let spec =
        json!({"matchingPrecedence": rank, "priorityLevelConfiguration": {"name": level}, "rules": [rule]});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Creates those of our CRDs that are missing, and waits until they are served.
pub fn install_crds(api: &Api) -> Result<()> {
    for crd in CRDS {
        let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        api.create_if_absent(path, &serde_saphyr::from_str(crd)?)?;
    }
    process::until_ok(|| crds_served(api)).context("installing the CRDs")
}

/// Discovery comes last, and kubectl needs it.
fn crds_served(api: &Api) -> Result<()> {
    let group = api.get("/apis/argoproj.io/v1alpha1")?;
    ensure!(group["resources"].as_array().map(Vec::len) >= Some(CRDS.len()), "served so far: {group}");
    api.get("/apis/argoproj.io/v1alpha1/workflows?limit=1").map(drop)
}

fn installed() -> bool {
    PROGRAMS.iter().all(|program| tools::require(program).is_some())
}

fn start_etcd(dir: &Path, [client, peer]: &[Port; 2]) -> Result<Process> {
    let (client_url, peer_url) =
        (format!("http://{}", client.address()), format!("http://{}", peer.address()));
    let mut command = Command::new(tools::locate("etcd")?);
    command
        .current_dir(dir)
        .args(["--data-dir=etcd", "--logger=zap", "--log-level=error"])
        .arg(format!("--quota-backend-bytes={}", 8u64 << 30))
        .args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url])
        .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
        .arg(format!("--initial-cluster=default={peer_url}"));
    let mut etcd = Process::spawn(&mut command, &dir.join("etcd.log"))?;
    etcd.wait_until_ready(|| Ok(TcpStream::connect(client.address()).map(drop)?))?;
    Ok(etcd)
}
