//! The commands of `docs/install.md`, as they stand, on a cluster where a mesh adds a container to every pod.
//!
//! They install a Tiphys for all namespaces, so `scripts/test-node` gives this module a cluster of its own.
//! The test supplies what the node lacks: a volume, the images' names, and two Services with their DNS names.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tiphys_loadtest::api::Api;
use tiphys_loadtest::process::{Process, tail};
use tiphys_loadtest::tools;
use tiphys_model::json::list;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use crate::local::TIPHYS;
use tiphys_loadtest::tools::write_certificate;

const INJECTED: &str = "mesh-proxy";
const PODS: &str = "/api/v1/namespaces/tiphys/pods";
/// For the whole page, on a busy machine.
const PATIENCE: Duration = Duration::from_secs(600);

fn kubectl(line: &str) -> Result<String> {
    tools::output(
        Command::new(tools::locate("kubectl")?).args(line.split(' ')).current_dir(tools::repository()),
    )
}

fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match probe() {
            Ok(found) => return Ok(found),
            Err(error) if started.elapsed() > PATIENCE => {
                bail!("waited until {what}: {error:#}\n{}", kubectl("get pods,events,workflows -A")?)
            }
            Err(_) => std::thread::sleep(Duration::from_millis(500)),
        }
    }
}

/// As `kind load docker-image` would.
fn name_the_images() -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    for (image, tag) in
        [("tiphys", version), ("tiphys-executor", version), ("postgres", "17-alpine"), ("busybox", "1.37")]
    {
        let [local, named] = ["local", tag].map(|tag| format!("docker.io/library/{image}:{tag}"));
        tools::output(Command::new("ctr").args(["-n", "k8s.io", "images", "tag", &local, &named]))?;
    }
    Ok(())
}

fn provide_a_volume(api: &Api, folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    let here = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]});
    let spec = json!({
        "capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": folder},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
    });
    api.create("/api/v1/persistentvolumes", &json!({"metadata": {"name": "only"}, "spec": spec})).map(drop)
}

/// Stands in for a Service: passes the node's port on to the same port of a ready pod.
fn serve_as_service(runtime: &Runtime, api: &Api, address: SocketAddr, selector: &str) -> Result<()> {
    let (listener, api) = (runtime.block_on(TcpListener::bind(address))?, api.clone());
    let path = format!("{PODS}?labelSelector=app.kubernetes.io/{selector}");
    let ready_pod = move || -> Option<IpAddr> {
        let pods = api.get(&path).ok()?;
        let is_ready = |pod: &&Value| {
            pod["metadata"]["deletionTimestamp"].is_null()
                && list(&pod["status"]["conditions"])
                    .iter()
                    .any(|it| it["type"] == "Ready" && it["status"] == "True")
        };
        list(&pods["items"]).iter().find(is_ready)?["status"]["podIP"].as_str()?.parse().ok()
    };
    runtime.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let ready_pod = ready_pod.clone();
            tokio::spawn(async move {
                let pod = tokio::task::spawn_blocking(ready_pod).await.ok()??;
                let mut server = TcpStream::connect((pod, address.port())).await.ok()?;
                client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await.ok()
            });
        }
    });
    Ok(())
}

/// A webhook that gives every pod a container that never ends, and the names of the two Services.
fn inject_into_every_pod(runtime: &Runtime, api: &Api, node: IpAddr, folder: &Path) -> Result<()> {
    let restricted = json!({
        "runAsUser": 1337, "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    let command = ["sh", "-c", "trap exit TERM; sleep 86400 & wait"];
    let container = json!({"name": INJECTED, "image": "busybox:local", "command": command, "securityContext": restricted});
    let names = json!([{"ip": node, "hostnames": ["tiphys-postgres", "tiphys.tiphys.svc"]}]);
    let patch = json!([
        {"op": "add", "path": "/spec/containers/-", "value": container},
        {"op": "add", "path": "/spec/hostAliases", "value": names},
    ]);
    let patch = BASE64_STANDARD.encode(patch.to_string());
    let review = move |Json(review): Json<Value>| async move {
        let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
        Json(json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
    };

    let [certificate, key] = ["webhook.crt", "webhook.key"].map(|name| folder.join(name));
    write_certificate(&certificate.to_string_lossy(), &key.to_string_lossy())?;
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
    let client = json!({"url": format!("https://{}/", listener.local_addr()?), "caBundle": BASE64_STANDARD.encode(fs::read(&certificate)?)});
    let tls = Some(tiphys_api::Tls::load(&certificate, &key)?);
    runtime.spawn(tiphys_api::serve(
        listener,
        Router::new().route("/", post(review)),
        tls,
        Default::default(),
    ));
    let webhook = json!({
        "name": "mesh.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": client,
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
    });
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    api.create(path, &json!({"metadata": {"name": "mesh"}, "webhooks": [webhook]}))?;
    let pod =
        json!({"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "main", "image": "any"}]}});
    wait_for("the webhook is called", || {
        let admitted = api.create("/api/v1/namespaces/default/pods?dryRun=All", &pod)?;
        ensure!(admitted["spec"]["containers"][1]["name"] == INJECTED);
        Ok(())
    })
}

/// Runs the shell blocks under one heading, in a folder that has the checkout's manifests.
fn follow(heading: &str, folder: &Path) -> Result<String> {
    let page = fs::read_to_string(tools::repository().join("docs/install.md"))?;
    let section =
        page.split("\n## ").find(|section| section.starts_with(heading)).context("no such heading")?;
    let blocks: Vec<_> =
        section.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    // A person sees the port open before typing on, and closes it at the end.
    let pause =
        "[ -z \"$(jobs -p)\" ] || until (: </dev/tcp/127.0.0.1/2746) 2>/dev/null; do sleep 0.2; done\n";
    let commands = blocks.join(pause).replace("cargo run --release --bin tiphys --", TIPHYS);
    for name in ["deploy", "examples"] {
        tools::output(Command::new("cp").arg("-r").arg(tools::repository().join(name)).arg(folder))?;
    }
    let (mut bash, log) = (Command::new("bash"), folder.join("page.log"));
    bash.args(["-ec", &format!("trap 'kill $(jobs -p)' EXIT\n{commands}")]).current_dir(folder);
    let mut process = Process::spawn(bash.env("no_proxy", "*").env("NO_PROXY", "*"), &log)?;
    let status =
        wait_for("the commands have ended", || process.exit_status().with_context(|| tail(&log, 20)))?;
    let output = fs::read_to_string(log)?;
    ensure!(status.success(), "{output}\n{}", kubectl("get pods,events -A")?);
    Ok(output)
}

fn secret(api: &Api, name: &str, key: &str) -> Result<String> {
    let secret = api.get(&format!("/api/v1/namespaces/tiphys/secrets/{name}"))?;
    Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().context("no such key")?)?)?)
}

fn password(api: &Api) -> Result<String> {
    secret(api, "tiphys-database", "password")
}

/// Asks the trial database as any pod of the cluster could.
fn sql(node: IpAddr, password: &str, mode: &str, statement: &str) -> Result<String> {
    let url = format!("postgres://tiphys:{password}@{node}/tiphys?sslmode={mode}");
    let psql = tools::locate("initdb")?.canonicalize()?.with_file_name("psql");
    Ok(tools::output(Command::new(psql).args(["-XAtw", &url, "-c", statement]))?.trim().to_owned())
}

fn assert_refused(answer: Result<String>, words: &str) {
    assert!(answer.as_ref().is_err_and(|error| error.to_string().contains(words)), "{answer:?}");
}

/// As the ServiceMonitor has it.
fn scrape(runtime: &Runtime, pod: &Value, authority: &[u8], token: &str) -> Result<String> {
    let address = SocketAddr::new(pod["status"]["podIP"].as_str().context("no address")?.parse()?, 9090);
    let client = reqwest::Client::builder().no_proxy().resolve("tiphys", address);
    let client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(authority)?).build()?;
    Ok(runtime.block_on(async {
        client.get("https://tiphys:9090/metrics").bearer_auth(token).send().await?.text().await
    })?)
}

#[test]
fn map_reduce_runs_over_tls_beside_injected_containers_and_the_password_is_the_installs_own() -> Result<()> {
    let Some(node) = tools::real_node() else { return Ok(()) };
    let api = Api::connect(Path::new(&std::env::var("KUBECONFIG")?))?;
    let (runtime, folder) = (Runtime::new()?, tempfile::tempdir()?);
    name_the_images()?;
    provide_a_volume(&api, Path::new("/var/lib/trial-database"))?;
    serve_as_service(&runtime, &api, (node, 5432).into(), "name=tiphys-postgres")?;
    serve_as_service(&runtime, &api, (node, 2746).into(), "component=coordinator")?;
    inject_into_every_pod(&runtime, &api, node, folder.path())?;

    let output = follow("Trying it out", folder.path())?;
    assert!(output.contains("Succeeded") && output.contains("square"), "{output}");
    let workflows = api.get("/apis/argoproj.io/v1alpha1/namespaces/default/workflows")?;
    assert_eq!(workflows["items"][0]["status"]["outputs"]["parameters"][0]["value"], "55");
    let pods = api.get("/api/v1/pods")?;
    assert_eq!(list(&pods["items"]).len(), 5 + 7);
    let authority = fs::read(folder.path().join("ca.crt"))?;
    for pod in list(&pods["items"]).iter() {
        assert!(list(&pod["spec"]["containers"]).iter().any(|it| it["name"] == INJECTED), "{pod}");
        if pod["metadata"]["namespace"] == "default" {
            assert!(["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase), "{pod}");
            assert!(pod["spec"].to_string().contains("https://tiphys.tiphys.svc:2746"), "{pod}");
        } else if pod["metadata"]["labels"]["app.kubernetes.io/name"] == "tiphys" {
            let token = secret(&api, "tiphys-metrics", "token")?;
            assert!(scrape(&runtime, pod, &authority, &token)?.contains("tiphys_database_reachable 1"));
            assert!(scrape(&runtime, pod, &authority, "another")?.contains("needs the bearer token"));
        }
    }

    let first = password(&api)?;
    assert!(sql(node, &first, "require", "SELECT url FROM leader")?.starts_with("https://"));
    assert_refused(sql(node, &first, "disable", "SELECT 1"), "no encryption");
    assert_refused(sql(node, "trial-only", "require", "SELECT 1"), "password authentication failed");
    kubectl("apply --server-side -k deploy")?;
    assert_eq!(password(&api)?, first);

    // The database and the Secret as 0.1.0 left them. An upgrade changes every pod's template.
    sql(node, &first, "require", "ALTER ROLE tiphys PASSWORD 'trial-only'")?;
    let data = [("password", "trial-only"), ("url", "postgres://tiphys:trial-only@tiphys-postgres/tiphys")];
    let data: Value = data.into_iter().map(|(key, value)| (key, BASE64_STANDARD.encode(value))).collect();
    let old =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tiphys-database"}, "data": data});
    fs::write(folder.path().join("old.json"), old.to_string())?;
    kubectl("-n tiphys delete secret tiphys-database")?;
    kubectl(&format!("-n tiphys apply --server-side -f {}/old.json", folder.path().display()))?;
    kubectl("apply --server-side -k deploy")?;
    // Too soon for a clean shutdown, so the database must also recover.
    kubectl("-n tiphys delete pod tiphys-postgres-0 --grace-period=1")?;
    kubectl("-n tiphys rollout restart deployment")?;
    for workload in
        ["statefulset/tiphys-postgres", "deployment/tiphys-coordinator", "deployment/tiphys-worker"]
    {
        kubectl(&format!("-n tiphys rollout status --timeout=5m {workload}"))?;
    }
    assert_refused(sql(node, "trial-only", "require", "SELECT 1"), "password authentication failed");
    assert_eq!(sql(node, &password(&api)?, "require", "SELECT phase FROM runs")?, "Succeeded");
    Ok(())
}
