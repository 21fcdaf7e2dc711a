//! Artifacts against a real S3 server: SeaweedFS, on loopback.

use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};
use tiphys_loadtest::ports::Port;
use tiphys_loadtest::process::{Process, Scratch};
use tiphys_loadtest::tools;
use tiphys_model::exec;

use crate::artifacts::MAKE_TREE;
use crate::harness::{Pod, eventually};

const LISTENERS: [&str; 8] = [
    "s3.port",
    "s3.port.grpc",
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
];

#[test]
fn artifacts_go_to_s3_and_back() {
    let Some(weed) = tools::require("weed") else { return };
    let scratch = Scratch::on_disk("s3").unwrap();
    let identity = json!({"name": "test", "credentials": [{"accessKey": "id", "secretKey": "right"}], "actions": ["Admin"]});
    std::fs::write(scratch.path().join("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();
    let ports = LISTENERS.map(|_| Port::reserve().unwrap());
    let mut command = Command::new(weed);
    command.current_dir(scratch.path()).args([
        "-logtostderr",
        "server",
        "-s3",
        "-dir=.",
        "-s3.config=s3.json",
    ]);
    command.args(["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]);
    command.args(["-s3.port.iceberg=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
    command.args([
        "-master.peers=none",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=32",
        "-volume.minFreeSpace=100MiB",
    ]);
    command.args(LISTENERS.iter().zip(&ports).map(|(flag, port)| format!("-{flag}={}", port.number())));
    let mut server = Process::spawn(&mut command, &scratch.path().join("log")).unwrap();
    server.wait_until_ready(|| Ok(TcpStream::connect(ports[0].address()).map(drop)?)).unwrap();

    let at = |key: &str| {
        json!({
            "endpoint": ports[0].address(),
            "insecure": true,
            "bucket": "bucket",
            "key": key,
            "createBucketIfNotPresent": {},
            "accessKeySecret": {"name": "s3", "key": "id"},
            "secretKeySecret": {"name": "s3", "key": "key"},
        })
    };
    let pod = |task: Value, key: &str| {
        Pod::new(task)
            .with(&exec::secret_variable("s3", "id"), "id")
            .with(&exec::secret_variable("s3", "key"), key)
    };
    let input = |key: &str| json!({"artifact": {"name": key, "path": key, "s3": at(key)}});

    // It listens before its volumes have joined.
    let probe = json!({"artifacts": [{"name": "a", "path": "a", "s3": at("probe")}]});
    eventually(|| pod(probe.clone(), "right").shell("echo 1 > a").code == 0);
    let outputs = json!([
        {"name": "packed", "path": "out", "s3": at("packed")},
        {"name": "loose", "path": "out", "archive": {"none": {}}, "s3": at("loose")},
        {"name": "parts", "path": "parts", "archive": {"none": {}}, "s3": at("parts")},
    ]);
    pod(json!({"artifacts": outputs}), "right")
        .shell(&format!("{MAKE_TREE}; seq 1500000 > parts"))
        .succeeded();
    let reader = pod(json!({"inputs": [input("packed"), input("loose"), input("parts")]}), "right");
    let read = reader.shell("cat packed/run 'loose/sub/é b'; seq 1500000 | cmp - parts");
    assert_eq!(read.succeeded().stdout, "2\n1\n");

    pod(json!({"inputs": [input("nothing")]}), "right").init().assert_says(64, "it does not exist");
    let mut optional = input("packed");
    optional["artifact"]["optional"] = true.into();
    pod(json!({"inputs": [optional]}), "wrong").init().assert_says(64, "403");
}
