//! Artifacts and their storage, from real containers.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tiphys_loadtest::proxy::Condition;
use tiphys_loadtest::s3::BUCKET;
use tiphys_loadtest::stack::Stack;
use tiphys_loadtest::storage::{Kind, Storage};
use tiphys_loadtest::tools;

use crate::rig::{builder, node, why};

fn submit(stack: &Stack, mut spec: Value) -> Result<String> {
    spec["entrypoint"] = "main".into();
    stack.create(json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": "w"}, "spec": spec}))
}

fn shell(script: &str) -> Value {
    json!({"image": "busybox:local", "command": ["sh", "-ec", script]})
}

/// An artifact that is not archived.
fn loose(mut location: Value, name: &str, path: &str) -> Value {
    (location["name"], location["path"], location["archive"]) =
        (name.into(), path.into(), json!({"none": {}}));
    location
}

fn content(storage: &Storage, key: &str) -> Result<Option<String>> {
    Ok(storage.get(key)?.map(|object| object.content))
}

/// One run reads from, writes to and cleans up in all three kinds, and is cut off from each in turn.
#[test]
fn a_run_waits_out_outages_and_its_gc_takes_only_what_it_uploaded() -> Result<()> {
    let Some(address) = tools::real_node() else { return Ok(()) };
    let Some(stack) = builder().start_on_real_node() else { return Ok(()) };
    let start = |kind| Storage::start(kind, address);
    let (Some(s3), Some(gcs), Some(azure)) = (start(Kind::S3)?, start(Kind::Gcs)?, start(Kind::Azure)?)
    else {
        return Ok(());
    };
    let stores = [("s3", &s3), ("gcs", &gcs), ("azure", &azure)];
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for (name, storage) in stores {
        stack.create(storage.secret())?;
        let odd: &[_] = if name == "s3" { &["in/b"] } else { &["in/", "in//b"] };
        for key in ["reports/last-year.csv", "team-b/model", "in/a"].iter().chain(odd) {
            storage.put(key, if key.ends_with('/') { "" } else { name }, None)?;
        }
        inputs.push(loose(storage.at("in"), name, &format!("/in/{name}")));
        for (key, path) in
            [("reports", "/tmp/out"), ("team-b", "/tmp/empty"), ("latest", "/tmp/out/today.csv")]
        {
            outputs.push(loose(storage.at(key), &format!("{name}-{key}"), path));
        }
    }
    let script = "mkdir /tmp/out /tmp/empty; cat /in/*/* > /tmp/out/today.csv; ln -s /etc/hosts /tmp/out/link
        until [ -e /tmp/go ]; do sleep 0.1; done";
    let work = json!({
        "name": "work", "container": shell(script), "inputs": {"artifacts": inputs}, "outputs": {"artifacts": outputs},
    });
    let mistyped = json!({"source": {"artifactPaths": s3.at("reprots")}, "transformation": []});
    let steps = json!([{"name": "work", "template": "work"}, {"name": "list", "template": "list", "continueOn": {"failed": true}}]);
    let templates = json!([{"name": "main", "steps": [steps]}, work, {"name": "list", "data": mistyped}]);

    gcs.set_link(Condition::Cut);
    let name =
        submit(&stack, json!({"artifactGC": {"strategy": "OnWorkflowDeletion"}, "templates": templates}))?;
    let says = |phase: &str, words: &str| {
        stack.wait_for_workflow(&name, &format!("says {words:?}"), |workflow| {
            let shows = |text: &str| if words.is_empty() { text.is_empty() } else { text.contains(words) };
            workflow.node("work").is_some_and(|work| work.phase == phase && shows(&work.message))
        })
    };
    says("Pending", &format!("waiting for gs://{BUCKET}/in"))?;
    gcs.set_link(Condition::Healthy);
    says("Running", "")?;

    azure.set_link(Condition::Cut);
    let pod =
        stack.pods()?.into_iter().find(|pod| pod.step().ends_with("work")).context("there is no pod")?;
    stack.kubectl(&["exec", pod.name(), "--container", "main", "--", "touch", "/tmp/go"])?;
    let wait = format!("waiting for azure://{BUCKET}/reports/today.csv");
    says("Running", &wait)?;
    assert!(why(&stack, &name, "Outage")?.contains(&wait));
    azure.set_link(Condition::Healthy);

    let ended = stack.wait_for_phase(&name, "Succeeded")?;
    assert_eq!(node(&ended, "work")?.message, "");
    let list = node(&ended, "list")?;
    assert!(list.phase == "Failed" && list.message.contains(&format!("s3://{BUCKET}/reprots")), "{list:?}");
    for (name, storage) in stores {
        let today = storage.get("reports/today.csv")?.context("it was not uploaded")?;
        assert_eq!(
            (today.content.as_str(), today.content_type.as_str()),
            ("azureazuregcsgcss3s3", "text/csv"),
            "{name}"
        );
        assert_eq!(content(storage, "reports/link")?, None, "{name}");
        storage.put("latest", "another's", None)?;
    }

    stack.api().delete(&stack.workflow_path(&name))?;
    stack.wait_for("GC has run", || {
        let left = stores.iter().map(|(_, storage)| content(storage, "reports/today.csv"));
        let is_gone = left.collect::<Result<Vec<_>>>()?.iter().all(Option::is_none);
        Ok((is_gone && stack.sql("SELECT COUNT(*) FROM chores")?.trim() == "0").then_some(()))
    })?;
    for (name, storage) in stores {
        for key in ["reports/last-year.csv", "team-b/model", "latest"] {
            assert!(content(storage, key)?.is_some(), "{name}: {key}");
        }
    }
    assert_eq!(stack.check()?.pods_ran, 2);
    Ok(())
}

/// Writes all that a step can see of the executor's secrets, once its hook and its probe have done so too.
const LOOK_AROUND: &str = "
    until [ -e /out/hook -a -e /out/probe ]; do sleep 0.1; done
    cat /proc/[0-9]*/environ /var/run/tiphys/*.json /var/run/tiphys-handover/*/* /out/hook /out/probe > /out/seen || true
    for pid in $(pidof executor); do head -c 1 /proc/$pid/maps > /dev/null && echo open || echo closed; done | sort > /out/access
    echo $0 $HTTP_PROXY > /proc/1/fd/1";

#[test]
fn a_step_can_neither_read_the_repositorys_key_nor_steer_its_uploads() -> Result<()> {
    let Some(address) = tools::real_node() else { return Ok(()) };
    let Some(stack) = builder().start_on_real_node() else { return Ok(()) };
    let Some(s3) = Storage::start(Kind::S3, address)? else { return Ok(()) };
    let secret = s3.secret();
    stack.create(secret.clone())?;

    // Nothing listens there.
    let nowhere = format!("http://{address}:1");
    let variable = |name: &str, value: &str| json!({"name": name, "value": value});
    let urls = ["HTTP_PROXY", "AWS_ENDPOINT_URL_S3"].map(|name| variable(name, &nowhere));
    let words =
        ["AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| variable(name, "the-steps"));
    let dump = |file: &str| {
        let script =
            format!("(env; cat /var/run/tiphys-handover/*/*) > /out/.{file}; mv /out/.{file} /out/{file}");
        json!({"exec": {"command": ["sh", "-c", script]}})
    };
    let template = |name: &str, user: u32, location: Value| {
        let script = json!({
            "image": "busybox:local", "command": ["sh"], "source": LOOK_AROUND, "env": ([&urls[..], &words].concat()),
            "lifecycle": {"postStart": dump("hook")}, "startupProbe": {"exec": dump("probe")["exec"], "periodSeconds": 1},
            "securityContext": {"runAsUser": user, "readOnlyRootFilesystem": true},
            "volumeMounts": [{"name": "out", "mountPath": "/out"}],
        });
        json!({"name": name, "script": script, "outputs": {"artifacts": [loose(location, "out", "/out")]}})
    };
    // Its keys come as a webhook's would: in variables of the init container that the template did not set.
    let mut location = s3.at("injected");
    let mut injected = Vec::new();
    for (field, name) in
        [("accessKeySecret", "AWS_ACCESS_KEY_ID"), ("secretKeySecret", "AWS_SECRET_ACCESS_KEY")]
    {
        let selector = location["s3"].as_object_mut().and_then(|place| place.remove(field));
        injected.push(json!({"name": name, "valueFrom": {"secretKeyRef": selector}}));
    }
    injected.push(variable("AWS_EC2_METADATA_SERVICE_ENDPOINT", &nowhere));
    location["s3"]["useSDKCreds"] = true.into();
    let mut with_identity = template("injected", 0, location);
    with_identity["podSpecPatch"] =
        json!({"initContainers": [{"name": "init", "env": injected}]}).to_string().into();

    let names = ["root", "nameless", "injected"];
    let main = json!({"name": "main", "steps": [names.map(|name| json!({"name": name, "template": name}))]});
    let templates = [
        main,
        template("root", 0, s3.at("root")),
        template("nameless", 54321, s3.at("nameless")),
        with_identity,
    ];
    let name = submit(&stack, json!({"volumes": [{"name": "out", "emptyDir": {}}], "templates": templates}))?;
    stack.wait_for_phase(&name, "Succeeded")?;

    let key = secret["stringData"]["key"].as_str().context("the Secret has no key")?;
    for name in names {
        let seen = content(&s3, &format!("{name}/seen"))?.context("it was not uploaded")?;
        assert!(seen.contains("AWS_REGION=the-steps") && !seen.contains(key), "{name}: {seen}");
        assert_eq!(content(&s3, &format!("{name}/access"))?.as_deref(), Some("closed\nopen\n"), "{name}");
    }
    for pod in stack.pods()? {
        let log = stack.kubectl(&["logs", pod.name(), "--container", "main"])?;
        assert!(log.contains(&format!("/argo/staging/script {nowhere}")), "{log}");
    }
    stack.check().map(drop)
}
