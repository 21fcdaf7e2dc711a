//! The service accounts of `deploy/base/rbac`, so that tests run the servers with the rights that we ship.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::api::Api;
use crate::control_plane::{FLOW_SCHEMAS, flow_schema};
use crate::process;
use crate::stack::parse_manifest;

const NAMESPACE: &str = "tiphys";
const ACCOUNTS: [&str; 2] = [
    include_str!("../../deploy/base/rbac/coordinator.yaml"),
    include_str!("../../deploy/base/rbac/worker.yaml"),
];
/// Longer than any benchmark.
const TOKEN_SECONDS: u32 = 7 * 24 * 3600;

/// The names under which the coordinators and the workers call the API server.
pub const USERS: [&str; 2] =
    ["system:serviceaccount:tiphys:tiphys-coordinator", "system:serviceaccount:tiphys:tiphys-worker"];

/// Creates what is missing of the accounts and their roles, and waits until they count in
/// `namespace`. Their requests are not queued, so that benchmarks measure no queue.
pub(crate) fn install(api: &Api, namespace: &str) -> Result<()> {
    api.create_if_absent("/api/v1/namespaces", &json!({"metadata": {"name": NAMESPACE}}))?;
    for manifest in ACCOUNTS {
        for object in parse_manifest(manifest)? {
            api.create_if_absent(&collection(&object, NAMESPACE)?, &object)?;
        }
    }
    api.create_if_absent(FLOW_SCHEMAS, &flow_schema("unqueued", &USERS, "*", "exempt", 500))?;

    // The authorizer learns of roles and bindings through watches, in order, and the worker's come last.
    let [_, worker] = USERS;
    for (verb, resource) in [("create", "pods"), ("create", "configmaps")] {
        let attributes = json!({"namespace": namespace, "verb": verb, "resource": resource});
        let review = json!({"spec": {"user": worker, "resourceAttributes": attributes}});
        process::until_ok(|| {
            let answer = api.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)?;
            ensure!(answer["status"]["allowed"] == true, "workers may not {verb} {resource}");
            Ok(())
        })?;
    }
    Ok(())
}

/// A bearer token of the account of `role`, which is `coordinator` or `worker`.
pub(crate) fn token(api: &Api, role: &str) -> Result<String> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/tiphys-{role}/token");
    let issued = api.create(&path, &json!({"spec": {"expirationSeconds": TOKEN_SECONDS}}))?;
    Ok(issued["status"]["token"].as_str().context("no token was issued")?.to_owned())
}

fn collection(object: &Value, namespace: &str) -> Result<String> {
    const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
    let kind = object["kind"].as_str().unwrap_or_default().to_lowercase();
    Ok(match kind.as_str() {
        "serviceaccount" => format!("/api/v1/namespaces/{namespace}/{kind}s"),
        "role" | "rolebinding" => format!("{RBAC}/namespaces/{namespace}/{kind}s"),
        "clusterrole" | "clusterrolebinding" => format!("{RBAC}/{kind}s"),
        _ => bail!("{kind:?} is not a kind of RBAC"),
    })
}
