//! Parameters, outputs and their aggregates.

use tiphys_model::Phase;

use crate::{assert_ends, check, script};

const SET: &str = "
        - name: set
          inputs: {parameters: [{name: to}]}
          outputs: {parameters: [{name: p, valueFrom: {path: /p}}]}
          metadata: {annotations: {do: 'set p {{inputs.parameters.to}}'}}
          container: {image: none, command: ['true']}";

#[test]
fn aggregates_are_in_item_order_and_of_succeeded_items_only() {
    let text = "
        templates:
        - name: main
          steps:
          - [{name: map, withItems: [9, 1, 0, 3], continueOn: {failed: true}, <<sleep {{item}}; echo {{item}}; exit {{=item == '0' ? 1 : 0}}>>}]
          - [{name: reduce, <<echo {{steps.map.outputs.result}}>>}]";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "map(2:0)=Failed");
        assert_eq!(script(sim, run, "reduce"), "echo [9,1,3]");
    });
}

#[test]
fn parameters_that_are_json_objects_are_gathered_as_objects_and_others_as_strings() {
    let text = "
        templates:
        - name: main
          steps:
          - - {name: maps, template: set, withItems: [{k: 1}, {k: 2}], arguments: {parameters: [{name: to, value: '{{item}}'}]}}
            - {name: numbers, template: set, withItems: [1, 2], arguments: {parameters: [{name: to, value: '{{item}}'}]}}
          - - {name: a, <<echo {{steps.maps.outputs.parameters.p}} {{steps.numbers.outputs.parameters.p}}>>}
            - {name: b, <<echo {{steps.numbers.outputs.parameters}}>>}";
    check(&(text.to_owned() + SET), |sim, run| {
        sim.finish(run);
        assert_eq!(script(sim, run, "a"), r#"echo [{"k":1},{"k":2}] ["1","2"]"#);
        assert_eq!(script(sim, run, "b"), r#"echo [{"p":"1"},{"p":"2"}]"#);
    });
}

#[test]
fn a_templates_outputs_reach_its_siblings_and_the_globals() {
    let text = "
        hooks: {exit: {<<echo {{workflow.outputs.parameters.g}}>>}}
        templates:
        - name: main
          dag:
            tasks:
            - {name: a, template: inner}
            - {name: b, depends: a, withItems: [0, 1], <<echo {{tasks.a.outputs.parameters.p}} {{=tasks.a.status}} {{=tasks.a.outputs.parameters.q}}>>}
        - name: inner
          steps: [[{name: s, template: set, arguments: {parameters: [{name: to, value: deep}]}}, {name: t, template: pod}]]
          outputs:
            parameters:
            - {name: p, globalName: g, valueFrom: {parameter: '{{steps.s.outputs.parameters.p}}'}}
            - {name: q, valueFrom: {expression: 'upper(steps.s.outputs.parameters.p)'}}";
    check(&(text.to_owned() + SET), |sim, run| {
        sim.finish(run);
        assert_eq!(
            [script(sim, run, "b(1:1)"), script(sim, run, "wf.onExit")],
            ["echo deep Succeeded DEEP", "echo deep"]
        );
    });
}

#[test]
fn an_output_that_never_came_gives_a_default_or_an_error_and_never_a_hang() {
    let text = "
        templates:
        - name: main
          dag:
            tasks:
            - {name: maker, template: set, when: 1 == 2, arguments: {parameters: [{name: to, value: x}]}}
            - {name: whole, depends: maker, <<{{tasks.maker.outputs.parameters.p}}>>}
            - {name: guarded, depends: maker, withItems: [0, 1], <<echo {{=tasks.maker.outputs.parameters.p ?? 'none'}}>>}
            - {name: part, depends: maker, <<echo {{tasks.maker.outputs.parameters.p}}>>}";
    check(&(text.to_owned() + SET), |sim, run| {
        assert_ends(sim, run, Phase::Error, "whole=Succeeded part=Error");
        assert_eq!([script(sim, run, "whole"), script(sim, run, "guarded(1:1)")], ["", "echo none"]);
    });
}

#[test]
fn inputs_come_from_config_maps_and_from_each_other() {
    let text = "
        templates:
        - name: main
          inputs:
            parameters:
            - {name: key, value: k}
            - {name: found, valueFrom: {configMapKeyRef: {name: map, key: '{{inputs.parameters.key}}'}}}
            - {name: lost, valueFrom: {configMapKeyRef: {name: map, key: other}, default: fallback}}
          steps: [[{name: a, <<echo {{inputs.parameters.found}} {{inputs.parameters.lost}}>>}]]";
    check(text, |sim, run| {
        sim.config_maps.insert("map/k".into(), "stored".into());
        sim.finish(run);
        assert_eq!(script(sim, run, "a"), "echo stored fallback");
    });
}

#[test]
fn a_tag_inside_a_parameter_is_expanded_in_every_shard() {
    let text = "
        arguments: {parameters: [{name: command, value: 'echo {{inputs.parameters.x}}'}]}
        templates:
        - name: main
          inputs: {parameters: [{name: x, value: hi}]}
          steps: [[{name: a, withItems: [0, 1], <<{{workflow.parameters.command}}>>}]]";
    check(text, |sim, run| {
        sim.finish(run);
        assert_eq!(script(sim, run, "a(1:1)"), "echo hi");
    });
}

#[test]
fn a_global_output_in_the_spec_reaches_every_pod() {
    let text = "
        podMetadata: {annotations: {seen: '{{workflow.outputs.parameters.g}}'}}
        templates:
        - name: main
          steps:
          - [{name: a, template: set, arguments: {parameters: [{name: to, value: far}]}}]
          - [{name: b, template: pod, withItems: [0, 1]}]";
    check(&(text.to_owned() + &SET.replace("name: p,", "name: p, globalName: g,")), |sim, run| {
        sim.finish(run);
        assert_eq!(sim.manifest(run, "b(1:1)")["metadata"]["annotations"]["seen"], "far");
    });
}
