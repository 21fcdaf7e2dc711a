//! What the examples need in order to run on one node with no outside network, and which of them cannot.

use anyhow::Result;
use serde_json::{Value, json};

use crate::corpus::{edit_objects, is_container};
use crate::s3::S3;
use crate::stack::{Mode, Stack};

/// `scripts/example-images` makes it.
const IMAGE: &str = "stand-in:local";

/// No registry says what these images run.
const ENTRYPOINTS: [(&str, &str); 3] =
    [("argoproj/argosay", "/argosay"), ("nginx", "nginx"), ("influxdb", "influxd")];

/// Why examples are left out, and the beginnings of their names.
const LEFT_OUT: [(&str, &[&str]); 5] = [
    (
        "it needs an outside network",
        &[
            "arguments-artifacts",
            "ci",
            "exit-handler-slack",
            "fun-with-gifs",
            "http-",
            "influxdb-ci",
            "input-artifact-",
            "life-cycle-hooks-",
            "output-artifact-azure",
            "output-artifact-gcs",
            "webhdfs-",
        ],
    ),
    (
        "it needs Windows, devices or Docker",
        &["hello-hybrid", "hello-windows", "resource-claims", "sidecar-dind"],
    ),
    ("it needs other software's kinds", &["k8s-resource-log-selector", "resource-flags"]),
    ("it needs cluster DNS", &["daemoned-stateful-set-with-service"]),
    ("it runs for 1,000 seconds", &["forever"]),
];

pub fn left_out(example: &str) -> Option<&'static str> {
    let is_listed = |names: &[&str]| names.iter().any(|name| example.starts_with(name));
    let installs_packages = (example == "sidecar").then_some(LEFT_OUT[0].0);
    LEFT_OUT.iter().find(|(_, names)| is_listed(names)).map(|(reason, _)| *reason).or(installs_packages)
}

/// Swaps each image for the stand-in, and each S3 server for ours.
pub fn prepare(object: &mut Value, s3: &S3) {
    edit_objects(object, "", &mut |field, object| {
        if is_container(field, object) {
            let image = object["image"].as_str().unwrap_or_default();
            let entrypoint = ENTRYPOINTS.iter().find(|(name, _)| image.starts_with(name));
            if let Some((_, program)) = entrypoint
                && object["command"].is_null()
            {
                object["command"] = json!([program]);
            }
            object["image"] = IMAGE.into();
            // Debian's busybox spells this option of Alpine's differently.
            if let Some(Value::String(script)) = object.pointer_mut("/args/0") {
                *script = script.replace("nc -lk ", "nc -ll ");
            }
        } else if field == "s3" && object["endpoint"].is_string() {
            let key = object["key"].take();
            *object = s3.location();
            object["key"] = key;
        } else if let ("resource", Some(manifest)) = (field, object["manifest"].as_str()) {
            let swap = |line: &str| match line.split_once(" image: ") {
                Some((indent, image)) if image.starts_with("argoproj/argosay") => {
                    format!("{indent} image: {IMAGE}\n{indent} command: [/argosay]\n")
                }
                Some((indent, _)) => format!("{indent} image: {IMAGE}\n"),
                None => format!("{line}\n"),
            };
            object["manifest"] = manifest.lines().map(swap).collect::<String>().into();
        }
    });
}

/// Creates what a cluster's administrator would: volumes, rights, Secrets, and the limits of database locks.
pub fn provide(stack: &Stack, s3: &S3) -> Result<()> {
    stack.create(s3.secret())?;
    let object =
        |kind: &str, name: &str| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
    let mut secret = object("Secret", "my-secret");
    secret["stringData"] = json!({"mypassword": "example"});
    stack.create(secret)?;
    for index in 0..8 {
        let mut volume = object("PersistentVolume", &format!("example-{index}"));
        volume["spec"] = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            // `scripts/real-node` gives the node a /var/lib of its own.
            "hostPath": {"path": format!("/var/lib/examples/{index}"), "type": "DirectoryOrCreate"},
        });
        stack.create(volume)?;
    }
    stack.create(object("ServiceAccount", "argo-server"))?;
    stack.create(json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "resource-steps"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "Group", "name": format!("system:serviceaccounts:{}", stack.namespace())}],
    }))?;
    for key in ["workflow", "template"] {
        stack.argo(Mode::Http1, &["sync", "create", key, "--type", "database", "--limit", "2"])?;
    }
    Ok(())
}
