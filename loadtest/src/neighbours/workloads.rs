//! The manifests of the rows, at any size. Each checks the values that it is given, so that a run which
//! loses them fails.

use serde_json::{Map, Value, json};

use crate::bench::Shape;
use crate::objects::COMPLETED_LABEL;

const RESULT: &str = "tiphys.io/simulated-result";
const EXIT_CODE: &str = "tiphys.io/simulated-exit-code";
/// 41 bytes with its comma.
const OBJECT: &str = r#"{"id":1234567,"file":"part-000.parquet"}"#;
/// 46 bytes with its comma.
const RECORD: &str = r#"{"id":1234567,"label":"sample","score":0.875}"#;

fn workflow(name: &str, templates: Value) -> Value {
    let spec = json!({"entrypoint": "main", "templates": templates});
    json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": name}, "spec": spec})
}

fn pod(name: &str, annotations: Value) -> Value {
    let container = json!({"image": "busybox", "command": ["true"]});
    json!({"name": name, "metadata": {"annotations": annotations}, "container": container})
}

/// The template `check`, whose simulated pod fails unless `holds` is true of its input `value`.
fn check(holds: &str) -> Value {
    let holds = holds.replace("VALUE", "inputs.parameters.value");
    let mut check = pod("check", json!({EXIT_CODE: tag(&format!("({holds}) ? 0 : 1"))}));
    check["inputs"] = json!({"parameters": [{"name": "value"}]});
    check
}

fn call(name: &str, template: &str, value: &str) -> Value {
    json!({"name": name, "template": template, "arguments": {"parameters": [{"name": "value", "value": value}]}})
}

fn looped(mut step: Value, items: usize) -> Value {
    step["withSequence"] = json!({"count": items.to_string()});
    step
}

fn step(name: &str, template: &str) -> Value {
    json!({"name": name, "template": template})
}

/// The template `main`, with one step after the other.
fn sequence(steps: impl IntoIterator<Item = Value>) -> Value {
    json!({"name": "main", "steps": steps.into_iter().map(|step| json!([step])).collect::<Value>()})
}

fn tag(expression: &str) -> String {
    format!("{{{{={expression}}}}}")
}

/// A JSON list, which is never anything but text on the way.
fn copies(item: &str, count: usize) -> String {
    tag(&format!("'[' + sprig.repeat({}, '{item},') + '{item}]'", count.saturating_sub(1)))
}

pub fn one_pod(name: &str) -> Value {
    Shape::Many.manifest(name, 1)
}

/// What [`picking`] is compared with.
pub fn plain_loop(name: &str, items: usize) -> Value {
    let each = looped(call("each", "check", "s3://bucket/data/part-{{item}}.parquet"), items);
    workflow(name, json!([sequence([each]), check("VALUE startsWith 's3://'")]))
}

/// Each item picks its own entry from a list that has 40 bytes for each.
pub fn picking(name: &str, items: usize) -> Value {
    let entry = "'s3://bucket/data/part-' + string(1000000 + #) + '.parquet'";
    let list =
        pod("list", json!({RESULT: tag(&format!("toJson(map(0..{}, {entry}))", items.saturating_sub(1)))}));
    let pick = tag("jsonpath(steps.list.outputs.result, '$[' + item + ']')");
    let steps = sequence([step("list", "list"), looped(call("each", "check", &pick), items)]);
    workflow(name, json!([steps, list, check("VALUE startsWith 's3://'")]))
}

/// A `withParam` over one step's result, of 41 bytes an object.
pub fn long_list(name: &str, items: usize) -> Value {
    let mut each = call("each", "check", "{{item.id}}");
    each["withParam"] = "{{steps.list.outputs.result}}".into();
    let list = pod("list", json!({RESULT: copies(OBJECT, items)}));
    workflow(name, json!([sequence([step("list", "list"), each]), list, check("VALUE == '1234567'")]))
}

/// The unquoted `when` is an error before any pod, and the retry has no limit.
pub fn endless_retry(name: &str) -> Value {
    let mut build = step("build", "work");
    build["when"] = "{{workflow.parameters.branch}} == main".into();
    let mut main = sequence([build]);
    main["retryStrategy"] = json!({"retryPolicy": "Always"});
    let mut workflow = workflow(name, json!([main, pod("work", json!({}))]));
    workflow["spec"]["arguments"] = json!({"parameters": [{"name": "branch", "value": "release-1.2.x"}]});
    workflow
}

fn gathering(name: &str, items: usize, result: &str, read: &str, holds: &str) -> Value {
    let steps = sequence([looped(step("each", "give"), items), call("read", "check", read)]);
    workflow(name, json!([steps, pod("give", json!({RESULT: result})), check(holds)]))
}

/// One step is given the results of all items, each a list of `records` objects of 46 bytes.
pub fn gathered_records(name: &str, items: usize, records: usize) -> Value {
    let holds = format!("len(VALUE) >= {}", items * records * RECORD.len());
    gathering(name, items, &copies(RECORD, records), "{{steps.each.outputs.result}}", &holds)
}

/// One step is given the results of all items, each a text of this length.
pub fn gathered_texts(name: &str, items: usize, bytes: usize) -> Value {
    let (result, holds) =
        (tag(&format!("sprig.repeat({bytes}, 'x')")), format!("len(VALUE) >= {}", items * bytes));
    gathering(name, items, &result, "{{steps.each.outputs.result}}", &holds)
}

/// The same, read through `??`. The reader takes any value, so only Tiphys can keep the run from succeeding.
pub fn gathered_or_default(name: &str, items: usize, bytes: usize) -> Value {
    let result = tag(&format!("sprig.repeat({bytes}, 'x')"));
    gathering(name, items, &result, &tag("len(steps.each.outputs.result ?? '')"), "true")
}

/// Every item fails, and the exit handler has a pod for each of `workflow.failures`.
pub fn reported_failures(name: &str, items: usize) -> Value {
    let mut report = call("report", "check", "{{item.phase}}");
    // As in Argo, the variable is a list inside a JSON string.
    report["withParam"] = tag("fromJSON(workflow.failures)").into();
    let templates = json!([
        sequence([looped(step("each", "fail"), items)]),
        {"name": "handler", "steps": [[report]]},
        pod("fail", json!({EXIT_CODE: "1"})),
        check("VALUE == 'Failed'"),
    ]);
    let mut workflow = workflow(name, templates);
    workflow["spec"]["onExit"] = "handler".into();
    workflow
}

/// A template that calls itself twice, for ever.
pub fn forking_recursion(name: &str) -> Value {
    workflow(name, json!([{"name": "main", "steps": [[step("left", "main"), step("right", "main")]]}]))
}

/// Each item has an entry of its own in the cache.
pub fn memoized_loop(name: &str, items: usize, cache: &str) -> Value {
    let mut work = pod("work", json!({}));
    work["inputs"] = json!({"parameters": [{"name": "value"}]});
    work["memoize"] =
        json!({"key": "item-{{inputs.parameters.value}}", "cache": {"configMap": {"name": cache}}});
    workflow(name, json!([sequence([looped(call("each", "work", "{{item}}"), items)]), work]))
}

/// A cron that fires once, `seconds` after its creation.
pub fn cron(name: &str, seconds: u64) -> Value {
    json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "CronWorkflow",
        "metadata": {"name": name},
        "spec": {
            "schedule": format!("@every {seconds}s"),
            "stopStrategy": {"expression": "cronworkflow.lastScheduledTime != nil"},
            "workflowSpec": one_pod("")["spec"],
        },
    })
}

/// A Workflow as a finished run leaves it, with 550 bytes a node. No controller takes it up.
pub fn finished(name: &str, nodes: usize) -> Value {
    const TIME: &str = "2020-01-01T00:00:00Z";
    let node = |index: usize| {
        let id = format!("{name}-{}", 1_000_000_000 + index);
        let node = json!({
            "id": id,
            "name": format!("{name}[0].item({index}:{index})"),
            "displayName": format!("item({index}:{index})"),
            "type": "Pod",
            "templateName": "work",
            "templateScope": format!("local/{name}"),
            "phase": "Succeeded",
            "boundaryID": name,
            "startedAt": TIME,
            "finishedAt": TIME,
            "progress": "1/1",
            "resourcesDuration": {"cpu": 1, "memory": 1},
            "inputs": {"parameters": [{"name": "file", "value": format!("s3://bucket/data/part-{index}.parquet")}]},
            "outputs": {"exitCode": "0"},
            "hostNodeName": "node-1",
            "taskResultSynced": true,
        });
        (id, node)
    };
    let mut workflow = Shape::Flat.manifest(name, nodes);
    workflow["metadata"]["labels"] =
        json!({COMPLETED_LABEL: "true", "workflows.argoproj.io/phase": "Succeeded"});
    let nodes: Map<_, _> = (0..nodes).map(node).collect();
    workflow["status"] = json!({"phase": "Succeeded", "startedAt": TIME, "finishedAt": TIME, "nodes": nodes});
    workflow
}
