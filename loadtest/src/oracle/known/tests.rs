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
