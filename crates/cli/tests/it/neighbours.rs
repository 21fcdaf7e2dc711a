//! Small forms of the rows of `loadtest neighbours` in which clients and objects are the load.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use tiphys_loadtest::neighbours::{catch_up, create_crons, create_finished, requests, workloads};
use tiphys_loadtest::stack::Stack;

use crate::rig::builder;

/// No server here comes near it. It makes the stack keep their peaks.
const CAP_MEBIBYTES: u64 = 1024;

fn names(list: &Value) -> Vec<&str> {
    list["items"].as_array().into_iter().flatten().filter_map(|it| it["metadata"]["name"].as_str()).collect()
}

/// The coordinator has made its own lists, and the API its one.
fn wait_for_lists(stack: &Stack) -> Result<()> {
    stack.wait_for("the API answers", || stack.rest()?.get(&stack.rest()?.workflows()).map(Some))?;
    stack.wait_for("three watches are open", || Ok((requests(stack, "watch")? >= 3).then_some(())))
}

fn disconnects(stack: &Stack) -> Result<f64> {
    Ok(stack.coordinator(0).metrics()?.sum("tiphys_api_stalled_disconnects_total", &[]).unwrap_or(0.0))
}

/// A finished Workflow of 1 MiB that is quick to parse.
fn bulky(index: usize) -> Value {
    let mut workflow = workloads::finished(&format!("old-{index}"), 1);
    workflow["status"]["outputs"] = json!({"result": "x".repeat(1 << 20)});
    workflow
}

#[test]
fn clients_that_stop_reading_share_the_objects_and_can_read_on() -> Result<()> {
    let Some(stack) = builder().memory_cap(CAP_MEBIBYTES).start() else { return Ok(()) };
    (0..6).try_for_each(|index| stack.create(bulky(index)).map(drop))?;
    wait_for_lists(&stack)?;
    let (rest, before) = (stack.rest()?, stack.coordinator(0).record().peak_bytes);
    let stall = |path: String| (0..50).map(|_| rest.stall(&path)).collect::<Result<Vec<_>>>();
    let (mut watches, _lists) = (stall(rest.events())?, stall(rest.workflows())?);
    catch_up(watches.swap_remove(0), 6)?;

    // One object for each client would be 100 MiB.
    let growth = (stack.coordinator(0).record().peak_bytes - before) >> 20;
    assert!(growth < 40, "{growth} MiB");
    assert_eq!((requests(&stack, "get")?, disconnects(&stack)?), (0, 0.0));
    stack.check().map(drop)
}

#[test]
fn past_the_budget_clients_that_stop_reading_are_disconnected_and_others_are_served() -> Result<()> {
    let Some(stack) = builder().memory_cap(CAP_MEBIBYTES).start() else { return Ok(()) };
    (0..3).try_for_each(|index| stack.create(bulky(index)).map(drop))?;
    wait_for_lists(&stack)?;
    let rest = stack.rest()?;
    // With `fields`, each has a copy of its own.
    let (path, mut stalled) = (format!("{}?fields=-result.object.spec", rest.events()), Vec::new());
    while disconnects(&stack)? == 0.0 {
        assert!(stalled.len() < 400, "more than the budget waits for clients");
        (0..10).try_for_each(|_| rest.stall(&path).map(|reply| stalled.push(reply)))?;
    }
    assert_eq!(names(&rest.get(&rest.workflows())?).len(), 3);
    let peak = stack.coordinator(0).record().peak_bytes >> 20;
    assert!(peak < 320, "{peak} MiB");
    stack.check().map(drop)
}

#[test]
fn a_page_of_workflows_is_one_small_request_and_shows_what_was_just_made() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    wait_for_lists(&stack)?;
    create_finished(&stack, 0..250, 1)?;
    let rest = stack.rest()?;
    let page = |query: &str| rest.get(&format!("{}?listOptions.limit=100&{query}", rest.workflows()));
    let (lists, mut all) = (requests(&stack, "list")?, Vec::new());
    for (after, next) in [("0", json!("100")), ("100", json!("200")), ("200", Value::Null)] {
        let page = page(&format!("listOptions.continue={after}"))?;
        assert_eq!(page["metadata"]["continue"], next);
        all.extend(names(&page).into_iter().map(str::to_owned));
    }
    all.sort();
    all.dedup();
    // Each asks for one object, to learn how many there are. Reading them all would take two lists a page.
    assert_eq!((all.len(), requests(&stack, "list")? - lists, requests(&stack, "get")?), (250, 3, 0));

    // In the same second, and against the order of their names.
    for name in ["c", "b", "a"] {
        let mut workflow = workloads::finished(name, 1);
        workflow["metadata"]["labels"]["team"] = name.into();
        stack.create(workflow)?;
        assert_eq!(names(&page(&format!("listOptions.labelSelector=team%3D{name}"))?), [name]);
        assert_eq!(rest.get(&format!("{}/@latest", rest.workflows()))?["metadata"]["name"], name);
    }
    stack.api().delete(&stack.workflow_path("a"))?;
    assert_eq!(page("listOptions.labelSelector=team%3Da")?["items"], Value::Null);
    stack.check().map(drop)
}

#[test]
fn crons_that_are_due_together_list_no_workflows() -> Result<()> {
    const CRONS: usize = 10;
    let Some(stack) = builder().start() else { return Ok(()) };
    wait_for_lists(&stack)?;
    let lists = requests(&stack, "list")?;
    create_crons(&stack, "due", CRONS, Instant::now() + Duration::from_secs(1))?;
    let path = format!("/apis/argoproj.io/v1alpha1/namespaces/{}/cronworkflows", stack.namespace());
    stack.wait_for("each has counted its child", || {
        let crons = stack.api().get(&path)?;
        let counted =
            crons["items"].as_array().into_iter().flatten().filter(|it| it["status"]["succeeded"] == 1);
        Ok((counted.count() == CRONS).then_some(()))
    })?;
    assert_eq!((requests(&stack, "list")?, stack.check()?.pods_ran), (lists, CRONS));
    Ok(())
}
