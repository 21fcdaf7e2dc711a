use serde_json::{Value, json};

use super::*;
use crate::oracle::case::Run;
use crate::oracle::report::Verdict;

/// A Steps whose one pod got `argument`.
fn run(phase: &str, message: &str, argument: &str) -> Facts {
    let nodes = json!({
        "w": {"id": "w", "name": "w", "type": "Steps", "templateName": "main", "phase": phase, "message": message},
        "w-1": {"id": "w-1", "name": "w[0].a", "type": "Pod", "templateName": "a", "phase": "Succeeded", "boundaryID": "w"},
    });
    let annotations = json!({crate::objects::NODE_NAME_ANNOTATION: "w[0].a"});
    let spec = json!({"containers": [{"name": "main", "args": [argument]}]});
    let pods = vec![json!({"metadata": {"annotations": annotations}, "spec": spec})];
    Facts::of(&Run {
        workflow: json!({"metadata": {"name": "w"}, "status": {"phase": phase, "nodes": nodes}}),
        pods,
    })
}

/// The reasons, and how many differences are left without one.
fn judge(parameter: &str, argo: &Facts, tiphys: &Facts) -> (Vec<Reason>, usize) {
    let spec: Value = json!({
        "arguments": {"parameters": [{"name": "p", "value": parameter}, {"name": "p2", "value": "{{workflow.name}}"}]},
        "templates": [{"name": "main"}, {"name": "a", "container": {"args": ["{{= len(workflow.parameters.p) }}"]}}],
    });
    let case = Case { workflow: json!({"spec": spec}), definitions: Vec::new(), victim: None };
    let verdict = Verdict::of(&case, argo, tiphys);
    (verdict.listed.into_iter().collect(), verdict.others.len())
}

#[test]
fn giving_up_excuses_the_phases_but_not_what_a_pod_was_given() {
    let argo = run("Error", "failed to resolve {{other}}", "1");
    assert_eq!(judge("x", &argo, &run("Succeeded", "", "1")), (vec![FOREIGN_TAG], 0));
    assert_eq!(judge("x", &argo, &run("Succeeded", "", "2")), (vec![FOREIGN_TAG], 1));
    assert_eq!(judge("x", &run("Error", "another cause", "1"), &run("Succeeded", "", "1")), (vec![], 2));
}

#[test]
fn nothing_excuses_a_run_that_tiphys_does_not_end() {
    for phase in ["Running", "Panicked"] {
        assert_eq!(
            judge("x", &run("Error", "failed to resolve {{other}}", "1"), &run(phase, "", "1")),
            (vec![], 2)
        );
    }
}

#[test]
fn an_expression_is_excused_only_if_the_parameter_that_it_reads_holds_a_tag() {
    let (argo, tiphys) = (run("Succeeded", "", "17"), run("Succeeded", "", "1"));
    assert_eq!(judge("{{workflow.name}}", &argo, &tiphys).1, 0);
    assert_eq!(judge("w", &argo, &tiphys), (vec![], 1));
}

#[test]
fn a_stuck_argo_is_excused_only_if_it_reads_an_output_that_never_came() {
    assert_eq!(judge("x", &run("Running", "", "1"), &run("Succeeded", "", "1")), (vec![], 2));
}

#[test]
fn an_unresolved_input_is_no_foreign_tag() {
    let argo = run("Error", "failed to resolve {{inputs.parameters.p}}", "1");
    assert_eq!(judge("x", &argo, &run("Succeeded", "", "1")), (vec![], 2));
}

#[test]
fn every_reason_is_in_the_docs() {
    let docs = include_str!("../../../../docs/compatibility.md");
    let missing: Vec<_> = reasons::ALL.iter().filter(|reason| !docs.contains(**reason)).collect();
    assert!(missing.is_empty(), "{missing:#?}");
}

/// The same, with these templates.
fn judge_with(templates: Value, argo: &Facts, tiphys: &Facts) -> (Vec<Reason>, usize) {
    let case =
        Case { workflow: json!({"spec": {"templates": templates}}), definitions: Vec::new(), victim: None };
    let verdict = Verdict::of(&case, argo, tiphys);
    (verdict.listed.into_iter().collect(), verdict.others.len())
}

#[test]
fn a_tag_that_argo_leaves_is_excused_only_if_it_came_through_an_input_and_the_rest_is_equal() {
    let tag = "{{inputs.parameters.x}}";
    let chained = json!([{"name": "a", "inputs": {"parameters": [{"name": "y", "default": tag}]}}]);
    let direct = json!([{"name": "a", "container": {"args": [tag]}}]);
    let argo = run("Succeeded", "", &format!("a.{tag}"));
    assert_eq!(judge_with(chained.clone(), &argo, &run("Succeeded", "", "a.1")), (vec![CHAINED], 0));
    assert_eq!(judge_with(chained, &argo, &run("Succeeded", "", "ab1")), (vec![], 1));
    assert_eq!(judge_with(direct, &argo, &run("Succeeded", "", "a.1")), (vec![], 1));
}

#[test]
fn a_refused_reference_to_a_step_is_excused_only_in_that_steps_own_hook() {
    let argo = run("Failed", "invalid spec: failed to resolve {{ steps.a.outputs.result }}", "1");
    let with_hook_on = |step: &str| {
        let arguments = json!({"parameters": [{"name": "p", "value": "{{ steps.a.outputs.result }}"}]});
        json!([{"name": "main", "steps": [[{"name": step, "hooks": {"ended": {"arguments": arguments}}}]]}])
    };
    let tiphys = run("Succeeded", "", "1");
    assert_eq!(judge_with(with_hook_on("a"), &argo, &tiphys), (vec![HOOK_ARGUMENT], 0));
    assert_eq!(judge_with(with_hook_on("b"), &argo, &tiphys), (vec![], 2));
}

#[test]
fn a_hook_that_argo_missed_is_excused_only_if_no_pod_follows_its_task() {
    let run = |has_hook: bool, has_follower: bool| {
        let mut nodes = json!({
            "w": {"id": "w", "name": "w", "type": "DAG", "templateName": "main", "phase": "Succeeded"},
            "w-1": {"id": "w-1", "name": "w.a", "type": "Steps", "phase": "Succeeded", "boundaryID": "w"},
        });
        if has_hook {
            nodes["w-2"] =
                json!({"id": "w-2", "name": "w.a.hooks.ended", "phase": "Succeeded", "boundaryID": "w"});
        }
        let pod =
            json!({"metadata": {"annotations": {crate::objects::NODE_NAME_ANNOTATION: "w.b"}}, "spec": {}});
        let workflow = json!({"metadata": {"name": "w"}, "status": {"phase": "Succeeded", "nodes": nodes}});
        Facts::of(&Run { workflow, pods: Vec::from_iter(has_follower.then_some(pod)) })
    };
    let dag =
        json!([{"name": "main", "dag": {"tasks": [{"name": "a"}, {"name": "b", "depends": "a.Succeeded"}]}}]);
    assert_eq!(judge_with(dag.clone(), &run(false, false), &run(true, false)), (vec![MISSED_HOOK], 0));
    assert_eq!(judge_with(dag.clone(), &run(false, true), &run(true, true)), (vec![], 1));
    assert_eq!(judge_with(dag, &run(true, false), &run(false, false)), (vec![], 1));
}
