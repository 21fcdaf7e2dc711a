//! The two servers as processes, and `tiphys release`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tiphys_cluster::{Error, Kind, Kubernetes, Objects, Pods};
use tiphys_loadtest::control_plane::{CONTROLLER, ControlPlane};
use tiphys_loadtest::ports::Port;
use tiphys_model::pod::PodRef;
use tiphys_model::{Slot, labels};

use crate::local::{Bench, TIPHYS, eventually};

/// The whole answer, or nothing.
fn get(address: SocketAddr, path: &str) -> String {
    let ask = || {
        let (mut socket, mut answer) = (TcpStream::connect(address)?, String::new());
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        socket.read_to_string(&mut answer).map(|_| answer)
    };
    ask().unwrap_or_default()
}

#[test]
fn a_server_without_its_database_is_healthy_unready_and_ends_on_sigterm() {
    let (bench, closed) = (Bench::new(), Port::reserve().unwrap());
    let kubeconfig = json!({
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", closed.address())}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    });
    bench.write("kubeconfig", &kubeconfig.to_string());
    for server in ["coordinator", "worker"] {
        let port = Port::reserve().unwrap();
        let running = bench.spawn(
            Command::new(TIPHYS)
                .args([server, "--kubeconfig", "kubeconfig", "--log-format", "json"])
                .env("TIPHYS_METRICS", port.address().to_string())
                .env("TIPHYS_DATABASE_URL", format!("postgres://user:hunter2@{}/db", closed.address())),
        );
        eventually("it waits", || running.stderr().contains("waiting for the database"));
        assert!(get(port.address(), "/healthz").starts_with("HTTP/1.0 200"));
        assert!(get(port.address(), "/readyz").starts_with("HTTP/1.0 503"));
        assert!(get(port.address(), "/metrics").contains("\ntiphys_kubernetes_requests_total{"));

        running.signal(Signal::SIGTERM);
        let log = running.finish().exits(0).stderr;
        assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
        assert!(!log.contains("hunter2"), "{log}");
    }
}

#[tokio::test]
async fn release_takes_only_our_finalizers_and_deletes_pods_that_could_never_start() {
    let Some(plane) = ControlPlane::shared() else { return };
    let (namespace, kubeconfig) = (plane.create_namespace().unwrap(), plane.kubeconfig(CONTROLLER));
    let cluster = Kubernetes::connect(Some(&kubeconfig)).await.unwrap();
    let (pods, objects): (&dyn Pods, &dyn Objects) = (&cluster, &cluster);
    for name in ["gated", "started"] {
        let pod =
            json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "main", "image": "x"}]}});
        let uid = pods.create(&namespace, &pod, Slot(0), "db").await.unwrap().uid;
        if name == "started" {
            pods.start(&namespace, &PodRef { name: name.into(), uid }).await.unwrap();
        }
    }
    let metadata = json!({"name": "wf", "finalizers": [labels::FINALIZER, "example.com/keep"]});
    objects.create(Kind::Workflow, &namespace, &json!({"metadata": metadata, "spec": {}})).await.unwrap();

    let release = |flags: &[&str]| {
        let mut command = Command::new(TIPHYS);
        command.args(["release", "-n", &namespace, "--kubeconfig"]).arg(&kubeconfig).args(flags);
        let bench = Bench::new();
        bench.spawn(&mut command).finish().exits(0).stdout
    };
    assert_eq!(release(&["--dry-run"]), "would release 2 pods and 1 workflow\n");
    assert_eq!(release(&[]), "released 2 pods and 1 workflow\n");
    assert!(matches!(pods.get(&namespace, "gated").await, Err(Error::NotFound(_))));
    assert!(!pods.get(&namespace, "started").await.unwrap().tracked);
    let workflow = objects.get(Kind::Workflow, &namespace, "wf").await.unwrap();
    assert_eq!(workflow["metadata"]["finalizers"], json!(["example.com/keep"]));
}
