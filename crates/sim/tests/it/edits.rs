//! Edits to a run under way, and retries with new code.

use serde_json::{Value, json};
use tiphys_model::{Outcome, Phase, RunId};
use tiphys_sim::Sim;

use crate::{assert_ends, check, script, seconds};

const LOOP: &str = "steps: [[{name: a, withSequence: {count: 200}, <<sleep 10>>}]]";

fn annotation(key: &str, value: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

/// Over a time in which every pod ends and is followed by others.
fn most_at_once(sim: &mut Sim, run: RunId) -> u32 {
    sim.pass(seconds(12));
    let look = |_| {
        sim.pass(seconds(1));
        sim.summary(run).pods.get(Phase::Running)
    };
    (0..15).map(look).max().unwrap_or_default()
}

fn condition(sim: &Sim, run: RunId) -> String {
    let conditions = sim.object(run)["status"]["conditions"].as_array().cloned().unwrap_or_default();
    let changed = conditions.into_iter().find(|it| it["type"] == "SpecChanged").unwrap_or_default();
    changed["message"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn parallelism_is_raised_lowered_and_taken_away_and_kills_nothing() {
    let of_workflow = |size: Option<u32>| json!({"spec": {"parallelism": size}});
    let of_template =
        |size: Option<u32>| annotation("parallelism.tiphys.io/main", Some(&size.unwrap_or(0).to_string()));
    let limits: [(_, &dyn Fn(Option<u32>) -> Value); 2] = [
        ("parallelism: 4\ntemplates:\n- name: main", &of_workflow),
        ("templates:\n- name: main\n  parallelism: 4", &of_template),
    ];
    for (limit, patch) in limits {
        check(&format!("\n{limit}\n  {LOOP}"), |sim, run| {
            assert_eq!(most_at_once(sim, run), 4);
            for size in [12, 2] {
                sim.patch(run, &patch(Some(size)));
                assert_eq!(most_at_once(sim, run), size);
            }
            sim.patch(run, &patch(None));
            assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Succeeded, 200));
            assert!(sim.peak() > 100);
        });
    }
}

#[test]
fn a_new_limit_counts_what_is_under_way() {
    let text = "
        templates:
        - name: main
          steps: [[{name: a, withSequence: {count: 6}, template: two}]]
        - name: two
          steps: [[{name: first, <<sleep 10>>}], [{name: second, <<sleep 30>>}]]";
    check(text, |sim, run| {
        sim.pass(seconds(5));
        sim.patch(run, &json!({"spec": {"parallelism": 2}}));
        assert_eq!(most_at_once(sim, run), 2);
        assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Succeeded, 12));
    });
}

#[test]
fn a_deadline_of_zero_ends_the_run_and_a_retry_drops_it() {
    check(&format!("\nparallelism: 50\ntemplates:\n- name: main\n  {LOOP}"), |sim, run| {
        sim.pass(seconds(5));
        sim.patch(run, &json!({"spec": {"activeDeadlineSeconds": 0}}));
        assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Failed, 50));
        sim.retry(run, true, &[], &[]);
        assert_eq!(sim.finish(run), Phase::Succeeded);
    });
}

#[test]
fn a_deadline_that_is_put_off_reaches_the_pods_of_every_shard() {
    let text = format!("\nparallelism: 50\nactiveDeadlineSeconds: 25\ntemplates:\n- name: main\n  {LOOP}");
    check(&text, |sim, run| {
        sim.pass(seconds(5));
        sim.patch(run, &json!({"spec": {"activeDeadlineSeconds": 1000}}));
        assert_eq!(sim.finish(run), Phase::Succeeded);
    });
}

#[test]
fn a_higher_priority_moves_a_run_up_the_queue_of_a_lock() {
    let text = "
        synchronization: {mutexes: [{name: m}]}
        templates:
        - {name: main, steps: [[{name: a, <<sleep 10>>}]]}";
    check(text, |sim, first| {
        let [second, third] = [(); 2].map(|()| {
            sim.pass(seconds(1));
            sim.submit(&crate::spec(text))
        });
        sim.pass(seconds(1));
        sim.patch(third, &json!({"spec": {"priority": 5}}));
        sim.finish(first);
        sim.finish(third);
        assert_eq!(sim.phase(second), Phase::Running);
        sim.finish(second);
    });
}

#[test]
fn a_failure_budget_is_brought_and_lowered() {
    let text = "
        parallelism: 2
        templates:
        - {name: main, steps: [[{name: a, withItems: [1, 1, 0, 0, 0, 0, 0, 0, 0, 0], <<sleep 10; exit {{item}}>>}]]}";
    for (budget, phase, ran) in [("20%", Phase::Succeeded, 10), ("1", Phase::Failed, 4)] {
        check(text, |sim, run| {
            sim.pass(seconds(15));
            sim.patch(run, &annotation("failure-budget.tiphys.io/main", Some(budget)));
            assert_eq!((sim.finish(run), sim.ran(run).len()), (phase, ran));
        });
    }
}

#[test]
fn a_pool_grows_and_shrinks_and_loses_no_item() {
    let text = "
        templates:
        - {name: main, steps: [[{name: a, template: work, withSequence: {count: 300}}]]}
        - name: work
          metadata: {annotations: {tiphys.io/pool: '2'}}
          container: {image: none, command: ['true'], env: [{name: DO, value: 'sleep 3'}]}";
    check(text, |sim, run| {
        for pods in [6, 1] {
            sim.patch(run, &annotation("pool.tiphys.io/work", Some(&pods.to_string())));
            sim.pass(seconds(30));
            let running = sim.summary(run).pools.values().map(|it| it.pods.get(Phase::Running)).sum::<u32>();
            assert_eq!(running, pods);
        }
        assert_eq!((sim.finish(run), sim.items_run()), (Phase::Succeeded, 300));
    });
}

#[test]
fn other_edits_get_a_condition_until_they_are_undone() {
    check(&format!("\nparallelism: 2\ntemplates:\n- name: main\n  {LOOP}"), |sim, run| {
        sim.pass(seconds(5));
        sim.patch(run, &json!({"spec": {"serviceAccountName": "other", "arguments": {}, "parallelism": -1}}));
        sim.patch(run, &annotation("pool.tiphys.io/main", Some("3")));
        assert_eq!(most_at_once(sim, run), 2);
        assert_eq!(
            condition(sim, run),
            "spec.serviceAccountName: applies only to a resubmitted workflow; \
             spec.parallelism: expected a whole number of at least 0, so it is ignored; \
             pool.tiphys.io/main: the run has no pooled template called \"main\", so it is ignored"
        );
        sim.patch(run, &json!({"spec": {"serviceAccountName": null, "parallelism": 200}}));
        sim.patch(run, &annotation("pool.tiphys.io/main", None));
        sim.finish(run);
        assert_eq!(condition(sim, run), "");
    });
}

const FIXABLE: &str = "
    templates:
    - {name: main, steps: [[{name: a, withItems: [0, 1, 0], template: work, arguments: {parameters: [{name: x, value: '{{item}}'}]}}]]}
    - name: work
      inputs: {parameters: [{name: x}]}
      metadata: {annotations: {do: 'exit {{inputs.parameters.x}}'}}
      container: {image: none, command: ['true']}";

fn edit_templates(sim: &mut Sim, run: RunId, change: impl FnOnce(&mut Value)) {
    let mut templates = sim.object(run)["spec"]["templates"].clone();
    change(&mut templates);
    sim.patch(run, &json!({"spec": {"templates": templates}}));
}

#[test]
fn a_retry_runs_the_edited_template_for_what_failed() {
    check(FIXABLE, |sim, run| {
        assert_eq!(sim.finish(run), Phase::Failed);
        edit_templates(sim, run, |it| it[1]["metadata"]["annotations"]["do"] = "exit 0".into());
        sim.retry(run, true, &[], &[]);
        assert_ends(sim, run, Phase::Succeeded, "a(1:1)=Succeeded");
        assert_eq!((script(sim, run, "a(1:1)").as_str(), sim.ran(run).len()), ("exit 0", 4));
    });
}

#[test]
fn a_change_of_the_graph_is_refused_by_name_and_loses_nothing() {
    const REFUSAL: &str = "cannot retry, since the graph has changed: template main has another `steps`. Undo that, or resubmit";
    check(FIXABLE, |sim, run| {
        sim.finish(run);
        edit_templates(sim, run, |it| it[0]["steps"][0][0]["name"] = "b".into());
        assert_eq!(sim.try_retry(run), Outcome::Refused(REFUSAL.into()));
        // The argo CLI cannot be answered, so the run fails again.
        sim.argo_retry(run);
        sim.pass(seconds(10));
        assert_eq!((sim.finish(run), sim.tree(run).message.as_str()), (Phase::Failed, REFUSAL));

        edit_templates(sim, run, |it| {
            it[0]["steps"][0][0]["name"] = "a".into();
            it[1]["metadata"] = Value::Null;
        });
        sim.retry(run, true, &[], &[]);
        assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Succeeded, 4));
    });
}

#[test]
fn kubeflow_retries_by_setting_the_phase_to_running() {
    check(FIXABLE, |sim, run| {
        sim.finish(run);
        let labels =
            json!({"workflows.argoproj.io/completed": null, "workflows.argoproj.io/phase": "Running"});
        let status = json!({"phase": "Running", "message": null, "finishedAt": null});
        sim.patch(run, &json!({"metadata": {"labels": labels}, "status": status}));
        sim.pass(seconds(10));
        assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Failed, 4));
    });
}
