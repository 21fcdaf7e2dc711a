//! Artifacts against a real S3 server: SeaweedFS, on loopback.

use std::net::Ipv4Addr;

use serde_json::{Value, json};
use tiphys_loadtest::s3::S3;
use tiphys_loadtest::tools;
use tiphys_model::exec;

use crate::artifacts::MAKE_TREE;
use crate::harness::{Pod, eventually};

#[test]
fn artifacts_go_to_s3_and_back() {
    let Some(_) = tools::require("weed") else { return };
    let s3 = S3::start(Ipv4Addr::LOCALHOST.into()).unwrap();
    let secret = s3.secret();
    let [id, right] = ["id", "key"].map(|field| secret["stringData"][field].as_str().unwrap());

    let at = |key: &str| {
        let mut at = s3.location();
        // Not the server's own bucket, so that the executor has to make it.
        (at["bucket"], at["key"], at["createBucketIfNotPresent"]) = (json!("bucket"), json!(key), json!({}));
        at
    };
    let pod = |task: Value, key: &str| {
        Pod::new(task)
            .with(&exec::secret_variable("s3", "id"), id)
            .with(&exec::secret_variable("s3", "key"), key)
    };
    let input = |key: &str| json!({"artifact": {"name": key, "path": key, "s3": at(key)}});

    // A new bucket has no volumes at first.
    let probe = json!({"artifacts": [{"name": "a", "path": "a", "s3": at("probe")}]});
    eventually(|| pod(probe.clone(), right).shell("echo 1 > a").code == 0);
    let outputs = json!([
        {"name": "packed", "path": "out", "s3": at("packed")},
        {"name": "loose", "path": "out", "archive": {"none": {}}, "s3": at("loose")},
        {"name": "parts", "path": "parts", "archive": {"none": {}}, "s3": at("parts")},
    ]);
    pod(json!({"artifacts": outputs}), right).shell(&format!("{MAKE_TREE}; seq 1500000 > parts")).succeeded();
    let reader = pod(json!({"inputs": [input("packed"), input("loose"), input("parts")]}), right);
    let read = reader.shell("cat packed/run 'loose/sub/é b'; seq 1500000 | cmp - parts");
    assert_eq!(read.succeeded().stdout, "2\n1\n");

    pod(json!({"inputs": [input("nothing")]}), right).init().assert_says(64, "it does not exist");
    let mut optional = input("packed");
    optional["artifact"]["optional"] = true.into();
    pod(json!({"inputs": [optional]}), "wrong").init().assert_says(64, "403");
}
