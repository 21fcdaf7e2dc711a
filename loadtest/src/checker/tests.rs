use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::objects::{FINALIZER, GATE, NODE_NAME_ANNOTATION, Pod, WORKFLOW_LABEL, Workflow};
use crate::watch::Event;

/// An API server in miniature: every call is one write, with the next revision.
struct Story {
    history: History,
    revision: u64,
    parallelism: Value,
    limit: Option<&'static str>,
    workflow_uid: &'static str,
}

#[derive(Clone, Copy)]
enum State {
    Gated,
    Started,
    Running,
    Succeeded,
    Failed,
    TurnedAway,
    DeletedOnNode,
    DeletedUnscheduled,
}
use State::*;

impl Story {
    fn new(parallelism: Option<u64>) -> Self {
        let (history, parallelism) = (History::new("ns"), json!(parallelism));
        let mut story = Self { history, revision: 0, parallelism, limit: None, workflow_uid: "first" };
        story.phase("Running");
        story
    }

    fn phase(&mut self, phase: &str) {
        self.status(json!({"phase": phase}));
    }

    fn status(&mut self, status: Value) {
        self.revision += 1;
        let workflow = json!({
            "metadata": {
                "name": "wf", "namespace": "ns", "uid": self.workflow_uid,
                "resourceVersion": self.revision.to_string(),
            },
            "spec": {"parallelism": self.parallelism},
            "status": status,
        });
        let bytes = workflow.to_string().len();
        self.history
            .handle_workflow(Event::Applied { object: Workflow::deserialize(workflow).unwrap(), bytes });
    }

    /// Pods `a1` and `a2` are both for the step `a`.
    fn object(&mut self, name: &str, state: State) -> Pod {
        self.revision += 1;
        let ran = json!([{"state": {"terminated": {"startedAt": "2030-01-01T00:00:00Z"}}}]);
        let (spec, status) = match state {
            Gated => (json!({"schedulingGates": [{"name": GATE}]}), json!({"phase": "Pending"})),
            Started | DeletedUnscheduled => (json!({}), json!({"phase": "Pending"})),
            Running | DeletedOnNode => (json!({"nodeName": "n"}), json!({"phase": "Running"})),
            Succeeded => (json!({}), json!({"phase": "Succeeded"})),
            Failed => (json!({"nodeName": "n"}), json!({"phase": "Failed", "containerStatuses": ran})),
            TurnedAway => (json!({"nodeName": "n"}), json!({"phase": "Failed", "reason": "Evicted"})),
        };
        let mut metadata = json!({
            "name": name, "namespace": "ns", "uid": name, "resourceVersion": self.revision.to_string(),
            "labels": {WORKFLOW_LABEL: "wf"}, "annotations": {NODE_NAME_ANNOTATION: &name[..1]},
            "finalizers": [FINALIZER],
            "deletionTimestamp": matches!(state, DeletedOnNode | DeletedUnscheduled).then_some("now"),
        });
        if let Some(limit) = self.limit {
            metadata["annotations"]["loadtest.tiphys.io/limit"] = limit.into();
        }
        Pod::deserialize(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    }

    fn pod(&mut self, name: &str, states: &[State]) {
        for &state in states {
            let object = self.object(name, state);
            self.history.handle_pod(Event::Applied { object, bytes: 0 });
            self.history.handle_pod(Event::Reached(Revision(self.revision)));
        }
    }

    fn relist(&mut self, pods: &[(&str, State)]) {
        self.history.handle_pod(Event::Listing);
        for &(name, state) in pods {
            let object = self.object(name, state);
            self.history.handle_pod(Event::Applied { object, bytes: 0 });
        }
        self.history.handle_pod(Event::Listed);
        self.history.handle_pod(Event::Reached(Revision(self.revision)));
    }

    fn broken(&self) -> Vec<Promise> {
        self.history.verdict().violations.iter().map(|violation| violation.promise).collect()
    }
}

#[test]
fn a_clean_run_breaks_nothing_and_is_counted() {
    let mut story = Story::new(Some(1));
    story.pod("b1", &[Gated]);
    story.pod("a1", &[Gated, Started, Running, Succeeded]);
    story.pod("b1", &[Started, Failed]);
    story.pod("c1", &[Gated]);
    story.phase("Failed");
    let pod = story.object("a1", Succeeded);
    story.history.handle_pod(Event::Removed(pod));

    let verdict = story.history.verdict();
    assert_eq!(verdict.violations, []);
    assert_eq!((verdict.pods_created, verdict.pods_ran, verdict.steps_ran, verdict.peak_pods), (3, 2, 2, 1));
    assert_eq!(
        verdict.leftovers,
        Leftovers { pods: 2, gated_pods: 1, pod_finalizers: 2, workflow_finalizers: 0 }
    );
}

#[test]
fn a_final_phase_before_a_pods_end_breaks_the_barrier() {
    for state in [Started, Running, DeletedOnNode] {
        let mut story = Story::new(None);
        story.pod("a1", &[state]);
        story.phase("Failed");
        assert_eq!(story.broken(), [Promise::Barrier]);
        story.pod("a1", &[Failed]);
        assert_eq!(story.broken(), [Promise::Barrier]);
    }
}

#[test]
fn a_deleted_pod_without_a_node_has_ended() {
    let mut story = Story::new(None);
    story.pod("a1", &[Started, DeletedUnscheduled]);
    story.phase("Failed");
    assert_eq!(story.broken(), []);
}

#[test]
fn a_pod_started_after_the_final_phase_breaks_the_barrier() {
    let mut story = Story::new(None);
    story.pod("a1", &[Gated]);
    story.phase("Failed");
    story.pod("a1", &[Started, Succeeded]);
    assert_eq!(story.broken(), [Promise::Barrier]);
}

#[test]
fn a_finished_workflow_may_show_no_live_node_and_no_lock() {
    let holding = |holders| json!({"semaphore": {"holding": [{"semaphore": "s", "holders": holders}]}});
    for (status, broken) in [
        (json!({"phase": "Failed", "nodes": {"x": {"phase": "Pending"}}}), true),
        (json!({"phase": "Failed", "synchronization": holding(json!(["wf"]))}), true),
        (json!({"phase": "Failed", "synchronization": holding(json!([]))}), false),
    ] {
        let mut story = Story::new(None);
        story.status(status);
        assert_eq!(story.history.verdict().broken(Promise::Barrier), broken);
    }
}

#[test]
fn a_second_pod_after_one_that_ran_breaks_once() {
    for first in [&[Started, Succeeded][..], &[Started, Failed], &[Started, Running, TurnedAway]] {
        let mut story = Story::new(None);
        story.pod("a1", first);
        story.pod("a2", &[Gated, Started]);
        assert_eq!(story.broken(), [Promise::Once]);
    }
}

#[test]
fn two_pods_that_could_both_run_break_once() {
    let mut story = Story::new(None);
    story.pod("a1", &[Started]);
    story.pod("a2", &[Started, Succeeded]);
    story.pod("a1", &[TurnedAway]);
    assert_eq!(story.broken(), [Promise::Once]);
}

#[test]
fn pods_that_never_ran_may_be_replaced() {
    let mut story = Story::new(None);
    story.pod("a1", &[Gated]);
    story.pod("a2", &[Gated, Started, TurnedAway]);
    story.pod("a3", &[Gated, Started, Succeeded]);
    story.pod("a4", &[Gated]);
    story.phase("Succeeded");
    assert_eq!(story.broken(), []);
}

#[test]
fn a_manual_retry_allows_one_more_run() {
    let mut story = Story::new(None);
    story.pod("a1", &[Started, Failed]);
    story.phase("Failed");
    story.phase("");
    story.pod("a2", &[Started, Failed]);
    assert_eq!(story.broken(), []);
    story.pod("a3", &[Started, Succeeded]);
    assert_eq!(story.broken(), [Promise::Once]);
}

#[test]
fn a_workflow_recreated_under_its_name_is_another_run() {
    let mut story = Story::new(None);
    story.pod("a1", &[Started, Succeeded]);
    story.phase("Succeeded");
    story.workflow_uid = "second";
    story.phase("Running");
    story.pod("a2", &[Started, Succeeded]);
    assert_eq!(story.broken(), []);
    assert_eq!(story.history.peak_workflows(|_| true), 1);
}

#[test]
fn workflows_whose_pods_interleave_overlap() {
    let mut story = Story::new(None);
    story.pod("a1", &[Started]);
    story.workflow_uid = "second";
    story.phase("Running");
    story.pod("b1", &[Started, Succeeded]);
    assert_eq!(story.history.peak_workflows(|_| true), 2);
}

#[test]
fn a_success_reported_as_a_deleted_pod_is_a_lost_result() {
    for (states, broken) in [([Started, Succeeded], true), ([Started, DeletedUnscheduled], false)] {
        let mut story = Story::new(None);
        story.pod("a1", &states);
        let node = json!({"name": "a", "phase": "Error", "message": "pod deleted"});
        story.status(json!({"phase": "Error", "nodes": {"x": node}}));
        assert_eq!(story.history.verdict().broken(Promise::Once), broken);
    }
}

#[test]
fn one_pod_over_parallelism_or_an_annotated_limit_breaks_it() {
    for (parallelism, limit) in [(Some(2), None), (None, Some("lock=2"))] {
        let mut story = Story::new(parallelism);
        story.limit = limit;
        story.pod("a1", &[Started]);
        story.pod("b1", &[Started, Succeeded]);
        story.pod("c1", &[Started, DeletedOnNode]);
        assert_eq!(story.broken(), []);
        story.pod("d1", &[Started]);
        assert_eq!(story.broken(), [Promise::Limits]);
    }
}

#[test]
fn a_gap_in_history_invents_no_violation() {
    let mut story = Story::new(Some(2));
    story.pod("a1", &[Started]);
    story.pod("b1", &[Started]);
    story.phase("Succeeded");
    story.relist(&[("c1", Succeeded), ("a1", Succeeded)]);
    let verdict = story.history.verdict();
    assert_eq!((verdict.violations, verdict.gaps, verdict.leftovers.pods), (vec![], 1, 2));
}

#[test]
fn a_gap_in_history_does_not_excuse_what_the_list_shows() {
    let mut story = Story::new(None);
    story.pod("a1", &[Started, Succeeded]);
    story.phase("Succeeded");
    story.relist(&[("a2", Running)]);
    assert_eq!(story.broken(), [Promise::Barrier, Promise::Once]);
}
