//! `resource` steps, against a real API server.

use http::Method;
use serde_json::{Value, json};
use tiphys_loadtest::control_plane::{ADMIN, ControlPlane};

use crate::harness::{Pod, eventually};

struct Namespace {
    plane: &'static ControlPlane,
    name: String,
}

impl Namespace {
    fn new() -> Option<Self> {
        let plane = ControlPlane::shared()?;
        Some(Self { plane, name: plane.create_namespace().unwrap() })
    }

    fn pod(&self, task: Value) -> Pod {
        let pod = Pod::new(task);
        let config = pod.path("kubeconfig");
        std::fs::write(&config, self.plane.kubeconfig_text(ADMIN, self.plane.address(), &self.name)).unwrap();
        pod.with("KUBECONFIG", config.display())
    }

    /// Its output `data` is the object's field of that name.
    fn step(&self, spec: Value) -> Pod {
        let owner =
            json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "name": "wf", "uid": "u"});
        let owner = (spec["setOwnerReference"] == true).then_some(owner);
        self.pod(json!({
            "step": {"resource": {"spec": spec, "namespace": self.name, "owner": owner}},
            "inputs": [{"artifact": {"name": "file", "raw": {"data": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: f}\ndata: {a: x}"}}}],
            "parameters": [{"name": "data", "jqFilter": ".data", "default": "none"}, {"name": "owner", "jsonPath": "{.metadata.ownerReferences[0].name}"}],
        }))
    }

    fn get(&self, path: &str) -> Option<Value> {
        let answer =
            self.plane.request(Method::GET, &format!("/api/v1/namespaces/{}/{path}", self.name), None);
        answer.ok().map(|text| serde_json::from_str(&text).unwrap())
    }
}

fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"of": name}}, "data": data})
}

#[test]
fn every_action_has_its_effect() {
    let Some(namespace) = Namespace::new() else { return };
    let create = json!({"action": "create", "setOwnerReference": true, "objects": [config_map("c", json!({"a": "1"}))]});
    assert_eq!(namespace.step(create.clone()).step().succeeded().parameter("owner"), "wf");
    namespace.step(create).step().assert_says(1, "already exists");

    let remove = json!([{"op": "remove", "path": "/data/a"}]);
    for (spec, data) in [
        (json!({"action": "apply", "objects": [config_map("c", json!({"a": "2"}))]}), r#"{"a":"2"}"#),
        (json!({"action": "patch", "objects": [config_map("c", json!({"b": "3"}))]}), r#"{"a":"2","b":"3"}"#),
        (
            json!({"action": "patch", "mergeStrategy": "json", "flags": ["cm", "c"], "objects": [remove]}),
            r#"{"b":"3"}"#,
        ),
        (
            json!({"action": "patch", "mergeStrategy": "json", "flags": ["--type", "merge"], "objects": [config_map("c", json!({"b": "5"}))]}),
            r#"{"b":"5"}"#,
        ),
        (json!({"action": "replace", "objects": [config_map("c", json!({"z": "4"}))]}), r#"{"z":"4"}"#),
        (json!({"action": "get", "flags": ["configmap/c"]}), r#"{"z":"4"}"#),
        (json!({"action": "get", "flags": ["cm", "c", "--subresource=scale", "--ignore-not-found"]}), "none"),
        (json!({"action": "apply", "manifestFrom": {"artifact": {"name": "file"}}}), r#"{"a":"x"}"#),
        (json!({"action": "delete", "flags": ["configmaps", "--selector", "of=c"]}), "none"),
        (json!({"action": "delete", "objects": [config_map("c", json!({}))]}), "none"),
        (json!({"action": "get", "flags": ["cm", "c", "--ignore-not-found"]}), "none"),
    ] {
        assert_eq!(namespace.step(spec.clone()).step().succeeded().parameter("data"), data, "{spec}");
    }
    namespace.step(json!({"action": "get", "flags": ["cm", "c"]})).step().assert_says(1, "not found");
    namespace
        .step(json!({"action": "delete", "flags": ["cm"]}))
        .step()
        .assert_says(1, "a name, a selector or --all");
    namespace
        .step(json!({"action": "delete", "flags": ["cm", "f", "--dry-run"]}))
        .step()
        .assert_says(1, "--dry-run");
    assert!(namespace.get("configmaps/f").is_some());
}

#[test]
fn a_step_waits_for_one_of_its_conditions() {
    let Some(namespace) = Namespace::new() else { return };
    for (name, state) in [("good", "done"), ("bad", "broken")] {
        let pod = namespace.step(json!({
            "action": "create",
            "objects": [config_map(name, json!({"state": "new"}))],
            "successCondition": "data.state == done",
            "failureCondition": "data.state in (broken, lost)",
        }));
        let running = pod.start("main", &["step"]);
        eventually(|| namespace.get(&format!("configmaps/{name}")).is_some());
        namespace
            .step(json!({"action": "patch", "objects": [config_map(name, json!({"state": state}))]}))
            .step()
            .succeeded();
        match name {
            "good" => assert_eq!(running.wait().succeeded().parameter("data"), r#"{"state":"done"}"#),
            _ => running
                .wait()
                .assert_says(1, "failure condition 'data.state in (broken, lost)' evaluated true"),
        }
    }
}
