use anyhow::Result;
use serde_json::json;
use tiphys_loadtest::api::{Failure, pods_path};
use tiphys_loadtest::bench::Shape;
use tiphys_loadtest::checker::{Leftovers, Promise};
use tiphys_loadtest::control_plane::CONTENDER;
use tiphys_loadtest::faults::Storm;
use tiphys_loadtest::floor::{Flaw, Floor, Plan};
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::stack::{Mode, Stack, Writes};
use tiphys_loadtest::tools;

use crate::without_tiphys;

/// Six pods, two at a time.
fn start_floor(stack: &Stack, flaw: Option<Flaw>) -> Result<Floor> {
    let mut workflow = Shape::Flat.manifest("wf", 6);
    workflow["spec"]["parallelism"] = 2.into();
    let plan = Plan {
        workflows: vec![stack.create(workflow)?],
        stages: vec![6],
        parallelism: Some(2),
        delete_pods: true,
        flaw,
    };
    Ok(Floor::start(stack.control_plane().api(CONTENDER)?, stack.namespace(), plan))
}

#[test]
fn the_checker_names_each_flaw_of_a_client_on_a_real_api_server() -> Result<()> {
    for (flaw, promise, held) in [
        (Flaw::FinishEarly, Promise::Barrier, 2),
        (Flaw::RunTwice, Promise::Once, 2),
        (Flaw::IgnoreParallelism, Promise::Limits, 6),
    ] {
        let Some(stack) = without_tiphys().script(|_| Script::hold()).start() else { return Ok(()) };
        let _floor = start_floor(&stack, Some(flaw))?;
        stack.wait_until("pods run", || stack.kubelet().running() == held)?;
        stack.kubelet().release_all();
        stack.wait_for_phase("wf", "Succeeded")?;

        let verdict = stack.checker().verdict()?;
        assert!(
            verdict.broken(promise) && verdict.violations.iter().all(|it| it.promise == promise),
            "{verdict}"
        );
        assert!(stack.check().is_err());
    }
    Ok(())
}

#[test]
fn history_stays_whole_through_a_restart_of_the_api_server() -> Result<()> {
    let Some(stack) = without_tiphys().own_control_plane().script(|_| Script::hold()).start() else {
        return Ok(());
    };
    let _floor = start_floor(&stack, None)?;
    stack.wait_until("two pods run", || stack.kubelet().running() == 2)?;
    stack.restart_api_server(Default::default())?;
    stack.kubelet().release_all();
    stack.wait_for_phase("wf", "Succeeded")?;

    let verdict = stack.check()?;
    assert_eq!((verdict.pods_ran, verdict.steps_ran, verdict.peak_pods), (6, 6, 2));
    assert_eq!(verdict.leftovers, Leftovers::default());
    assert_eq!(stack.writes()?, Writes { pods: 6 * 4, workflows: 2, ..Writes::default() });
    Ok(())
}

#[test]
fn failing_writes_hit_only_the_contender() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    let controller = stack.control_plane().api(CONTENDER)?;
    let pods = format!("{}?dryRun=All", pods_path(stack.namespace()));
    let pod =
        json!({"metadata": {"name": "p"}, "spec": {"containers": [{"name": "main", "image": "busybox"}]}});

    let failing = Storm::of_errors(&stack)?;
    let error = stack.wait_for("writes fail", || Ok(controller.create(&pods, &pod).err()))?;
    assert_eq!(error.downcast_ref::<Failure>().unwrap().code, Some(500));
    stack.api().create(&pods, &pod)?;
    drop(failing);
    stack.wait_until("writes succeed", || controller.create(&pods, &pod).is_ok())
}

#[test]
fn throttling_answers_429_until_it_ends() -> Result<()> {
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    let contender = stack.control_plane().api(CONTENDER)?;
    let pods = pods_path(stack.namespace());
    let refusal = || {
        std::thread::scope(|scope| {
            let requests: Vec<_> = (0..16).map(|_| scope.spawn(|| contender.get(&pods))).collect();
            requests.into_iter().find_map(|request| request.join().unwrap().err())
        })
    };

    let storm = Storm::of_throttling(&stack)?;
    let error = stack.wait_for("requests are refused", || Ok(refusal()))?;
    assert_eq!(error.downcast_ref::<Failure>().unwrap().code, Some(429));
    drop(storm);
    stack.wait_until("requests pass", || refusal().is_none())
}

#[test]
fn kubernetes_own_controllers_can_be_added() -> Result<()> {
    let Some(_) = tools::require("kube-controller-manager") else { return Ok(()) };
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    let _controllers = stack.control_plane().start_controllers(&["resourcequota"])?;
    stack
        .submit("{apiVersion: v1, kind: ResourceQuota, metadata: {name: full}, spec: {hard: {pods: '0'}}}")?;
    let pod =
        "{apiVersion: v1, kind: Pod, metadata: {generateName: p}, spec: {containers: [{name: a, image: a}]}}";
    stack.wait_until("the quota is full", || {
        stack.submit(pod).is_err_and(|it| format!("{it:#}").contains("exceeded quota"))
    })
}

#[test]
fn the_real_clients_work_with_our_crds() -> Result<()> {
    let (Some(_), Some(_)) = (tools::require("argo"), tools::require("kubectl")) else { return Ok(()) };
    let Some(stack) = without_tiphys().start() else { return Ok(()) };
    let file = stack.file("wf.json", &Shape::Dag.manifest("wf", 4).to_string())?;
    stack.argo(Mode::Kubernetes, &["submit", &file])?;
    stack
        .api()
        .patch(&stack.workflow_path("wf"), &json!({"status": {"phase": "Running", "message": "hello"}}))?;

    let table = stack.kubectl(&["get", "wf"])?;
    assert!(table.contains("Running") && table.contains("hello"), "{table}");
    stack.kubectl(&["get", "wftmpl,cwft,cronwf"])?;
    let crds = tools::repository().join("deploy/crds");
    let applied =
        stack.kubectl(&["apply", "--server-side", "--dry-run=server", "-k", crds.to_str().unwrap()])?;
    assert_eq!(applied.lines().count(), 4);
    assert!(stack.argo(Mode::Kubernetes, &["get", "absent"]).is_err());
    Ok(())
}
