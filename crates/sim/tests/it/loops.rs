//! Loops, and how they are cut into shards.

use tiphys_model::Phase;
use tiphys_sim::{Options, Sim};

use crate::{assert_ends, check, script, spec};

#[test]
fn sequences_count_up_down_and_not_at_all() {
    let text = "
        templates:
        - name: main
          steps:
          - - {name: up, template: pod, withSequence: {start: 8, count: 2, format: 'n%02X'}}
            - {name: down, template: pod, withSequence: {start: 2, end: 1}}
            - {name: none, template: pod, withSequence: {count: 0}}
            - {name: some, template: pod, withItems: [1, 2], when: '{{item}} > 1'}";
    check(text, |sim, run| {
        let nodes =
            "up(1:n09)=Succeeded down(0:2)=Succeeded down(1:1)=Succeeded none=Skipped some(0:1)=Skipped";
        assert_ends(sim, run, Phase::Succeeded, nodes);
        assert_eq!(sim.node(run, "some(0:1)").message, "when '1 > 1' evaluated false");
    });
}

#[test]
fn a_list_that_is_no_list_or_too_long_is_an_error() {
    let text = "
        templates:
        - name: main
          dag:
            tasks:
            - {name: text, <<echo 10000001>>}
            - {name: bad, template: pod, depends: text, withParam: '{{tasks.text.outputs.result}}'}
            - {name: long, template: pod, depends: text, withSequence: {count: '{{tasks.text.outputs.result}}'}}";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Error, "bad=Error long=Error");
        assert!(
            sim.node(run, "bad")
                .message
                .starts_with("withParam value could not be parsed as a JSON list: 10000001")
        );
        assert_eq!(
            sim.node(run, "long").message,
            "a loop may have 10000000 items, and this one has 10000001"
        );
    });
}

#[test]
fn nested_loops_spread_over_shards_at_three_writes_a_pod() {
    let text = "
        templates:
        - {name: main, steps: [[{name: a, template: middle, withSequence: {count: 5}}]]}
        - {name: middle, steps: [[{name: b, template: inner, withSequence: {count: 5}}]]}
        - {name: inner, steps: [[{name: c, template: pod, withSequence: {count: 6}}]]}";
    let mut sim = Sim::new(Options { shard_size: 12, workers: 3, ..Options::default() });
    let run = sim.submit(&spec(text));
    assert_eq!((sim.finish(run), sim.ran(run).len(), sim.writes().1), (Phase::Succeeded, 150, 450));
    assert_eq!(sim.shards(), 1 + 5 + 5 * 3);
}

#[test]
fn loops_whose_width_is_known_only_at_run_time_spread_too() {
    let text = "
        arguments: {parameters: [{name: list, value: '[1,2,3,4,5,6,7,8]'}]}
        templates:
        - {name: main, steps: [[{name: a, template: inner, withParam: '{{workflow.parameters.list}}'}]]}
        - name: inner
          inputs: {parameters: [{name: list, value: '{{workflow.parameters.list}}'}]}
          steps: [[{name: b, withParam: '{{inputs.parameters.list}}', <<echo {{item}} of {{inputs.parameters.list}}>>}]]";
    let mut sim = Sim::new(Options { shard_size: 10, ..Options::default() });
    let run = sim.submit(&spec(text));
    assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Succeeded, 64));
    assert!(sim.shards() > 6, "{} shards", sim.shards());
    assert_eq!(script(&sim, run, "b(7:8)"), "echo 8 of [1,2,3,4,5,6,7,8]");
}

#[test]
fn pod_gc_can_spare_the_pods_of_exit_handlers() {
    let text = "
        onExit: pod
        podGC:
          strategy: OnPodCompletion
          labelSelector: {matchExpressions: [{key: workflows.argoproj.io/on-exit, operator: DoesNotExist}]}
        templates:
        - {name: main, steps: [[{name: a, template: pod, withItems: [0, 1]}]]}";
    check(text, |sim, run| {
        sim.finish(run);
        sim.settle();
        assert_eq!((sim.ran(run).len(), sim.pod_names().len()), (3, 1));
    });
}

#[test]
fn pod_gc_deletes_what_its_strategy_and_selector_choose() {
    let text = "
        podGC: {strategy: OnPodSuccess, labelSelector: {matchLabels: {gc: 'yes'}}}
        templates:
        - name: main
          steps: [[{name: a, template: labelled, withItems: [0, 1], arguments: {parameters: [{name: code, value: '{{item}}'}]}}, {name: b, template: pod}]]
        - name: labelled
          inputs: {parameters: [{name: code}]}
          metadata: {labels: {gc: 'yes'}, annotations: {do: 'exit {{inputs.parameters.code}}'}}
          container: {image: none}";
    check(text, |sim, run| {
        sim.finish(run);
        sim.settle();
        assert_eq!(sim.pod_names().len(), 2);
        assert_eq!((script(sim, run, "a(1:1)").as_str(), script(sim, run, "b").as_str()), ("exit 1", ""));
    });
}
