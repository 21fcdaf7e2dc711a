//! Parameters, outputs and their aggregates.

use std::collections::BTreeSet;

use tiphys_model::Phase;
use tiphys_sim::{Options, Sim};

use crate::{assert_ends, check, script, spec};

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
        sim.set_config_map("map", "k", "stored");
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

#[test]
fn items_and_gathered_results_keep_their_text() {
    let text = r#"
        templates:
        - name: main
          steps:
          - - name: map
              template: pod
              withParam: '[3.10, 123456789012345678901234, {"z": {"b": 1.0, "a": "x&y"} }]'
              arguments: {parameters: [{name: do, value: 'echo {{item}}'}]}
          - [{name: again, withParam: '{{steps.map.outputs.result}}', <<echo {{item}}>>}]
          - [{name: all, <<echo {{steps.map.outputs.result}}>>}]"#;
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "again(0:3.10)=Succeeded");
        let all = r#"echo [3.10,123456789012345678901234,{"z":{"b":1.0,"a":"x\u0026y"}}]"#;
        assert_eq!(script(sim, run, "all"), all);
        assert_eq!(
            script(sim, run, r#"again(2:z:{"b":1.0,"a":"x&y"})"#),
            r#"echo {"z":{"b":1.0,"a":"x\u0026y"}}"#
        );
    });
}

#[test]
fn each_random_call_draws_its_own_value_and_a_workflow_parameter_has_one() {
    let text = "
        arguments: {parameters: [{name: id, value: '{{=sprig.uuidv4()}}'}]}
        templates:
        - name: main
          inputs: {parameters: [{name: id}, {name: a, value: '{{=sprig.uuidv4()}}'}, {name: b, default: '{{=sprig.uuidv4()}}'}]}
          steps:
          - - {name: own, <<echo {{inputs.parameters.id}} {{inputs.parameters.a}} {{inputs.parameters.b}}>>}
            - {name: each, withItems: [0, 1], <<echo {{workflow.parameters.id}} {{=sprig.uuidv4()}} {{=sprig.uuidv4()}}>>}";
    check(text, |sim, run| {
        sim.finish(run);
        let scripts = ["own", "each(0:0)", "each(1:1)"].map(|name| script(sim, run, name));
        let ids: BTreeSet<_> = scripts.iter().flat_map(|script| script.split(' ').skip(1)).collect();
        assert!(ids.len() == 7 && ids.iter().all(|id| id.len() == 36), "{scripts:?}");
    });
}

#[test]
fn inputs_read_later_inputs_and_config_maps_and_one_that_fails_harms_only_its_reader() {
    let text = "
        templates:
        - name: main
          inputs:
            parameters:
            - {name: a, value: '{{=upper(inputs.parameters.b)}}'}
            - {name: b, value: 'b{{inputs.parameters.c}}'}
            - {name: c, valueFrom: {configMapKeyRef: {name: map, key: k}}}
            - {name: bad, value: '{{=asInt(inputs.parameters.c)}}'}
          dag:
            tasks:
            - {name: good, withItems: [0, 1], <<echo {{inputs.parameters.a}}>>}
            - {name: guarded, when: 'false', <<echo {{inputs.parameters.bad}}>>}
            - {name: reader, <<echo {{inputs.parameters.bad}}>>}";
    check(text, |sim, run| {
        sim.set_config_map("map", "k", "stored");
        assert_ends(sim, run, Phase::Error, "guarded=Skipped reader=Error");
        assert_eq!(script(sim, run, "good(1:1)"), "echo BSTORED");
    });
}

#[test]
fn names_of_tasks_and_outputs_may_hold_inputs() {
    let text = "
        templates:
        - name: main
          inputs: {parameters: [{name: day, value: mon}]}
          dag:
            tasks:
            - {name: 'run-{{inputs.parameters.day}}', template: named, arguments: {parameters: [{name: key, value: k}]}}
            - name: after
              depends: 'run-{{inputs.parameters.day}}.Succeeded'
              withItems: [0, 1]
              template: pod
              arguments: {parameters: [{name: do, value: 'echo {{tasks.run-{{inputs.parameters.day}}.outputs.parameters.out-k}}'}]}
        - name: named
          inputs: {parameters: [{name: key}]}
          outputs: {parameters: [{name: 'out-{{inputs.parameters.key}}', valueFrom: {path: /p}}]}
          metadata: {annotations: {do: 'set out-k {{tasks.name}}'}}
          container: {image: none, command: ['true']}";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "run-mon=Succeeded");
        assert_eq!(script(sim, run, "after(1:1)"), "echo run-mon");
    });
}

#[test]
fn the_workflows_volumes_read_the_steps_and_inputs_around_a_pod() {
    let text = "
        volumes: [{name: v, configMap: {name: '{{steps.a.outputs.parameters.p}}-{{inputs.parameters.x}}'}}]
        templates:
        - name: main
          steps:
          - [{name: a, template: set, arguments: {parameters: [{name: to, value: far}]}}]
          - [{name: b, template: inner, withItems: [0, 1], arguments: {parameters: [{name: x, value: '{{item}}'}]}}]
        - name: inner
          inputs: {parameters: [{name: x}]}
          steps: [[{name: 'c{{inputs.parameters.x}}', template: mount, withItems: [0, 1]}]]
        - {name: mount, container: {image: none, command: ['true'], volumeMounts: [{name: v, mountPath: /v}]}}";
    check(&(text.to_owned() + SET), |sim, run| {
        sim.finish(run);
        assert_eq!(sim.manifest(run, "c1(0:0)")["spec"]["volumes"][0]["configMap"]["name"], "far-1");
    });
}

#[test]
fn a_loop_without_items_that_ran_gives_empty_lists_unless_there_is_a_default() {
    let text = "
        templates:
        - name: main
          steps:
          - - {name: none, template: set, withParam: '[]', arguments: {parameters: [{name: to, value: x}]}}
            - {name: skipped, template: set, withItems: [0, 1], when: '{{item}} == 2', arguments: {parameters: [{name: to, value: x}]}}
          - - {name: a, withItems: [0, 1], <<echo {{steps.none.outputs.result}} {{steps.none.outputs.parameters}} {{steps.skipped.outputs.parameters.p}}>>}
            - {name: b, withItems: [0, 1], <<echo {{=steps.skipped.outputs.parameters.p ?? 'nil'}} {{steps.skipped.id}}>>}";
    for (default, expected) in [("", ["[]", "nil"]), (", default: d", ["d", "d"])] {
        check(&(text.to_owned() + &SET.replace("path: /p", &format!("path: /p{default}"))), |sim, run| {
            sim.finish(run);
            let group = tiphys_engine::names::node_id("wf", &sim.node(run, "[0]"));
            assert_eq!(script(sim, run, "a(1:1)"), format!("echo [] [] {}", expected[0]));
            assert_eq!(script(sim, run, "b(1:1)"), format!("echo {} {group}", expected[1]));
        });
    }
}

#[test]
fn a_condition_on_the_item_is_not_judged_before_there_are_items() {
    let text = r#"
        templates:
        - name: main
          steps:
          - [{name: list, <<echo [1, 2]>>}]
          - - {name: each, template: pod, withParam: '{{steps.list.outputs.result}}', when: "'{{item}}' == '2'"}
            - {name: never, template: pod, withParam: '{{steps.list.outputs.result}}', when: 1 == 2}"#;
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "each(0:1)=Skipped each(1:2)=Succeeded never=Skipped");
    });
}

#[test]
fn outputs_past_the_limit_are_an_error_that_no_default_hides() {
    let text = "
        templates:
        - name: main
          steps:
          - [{name: each, template: large, withSequence: {count: 44}, continueOn: {error: true}}]
          - [{name: read, <<echo {{=len(steps.each.outputs.parameters.p ?? '')}}>>}]
        - name: large
          suspend: {duration: 0s}
          outputs: {parameters: [{name: p, value: '{{=repeat(\"<\", 512 * 1024)}}'}]}";
    let mut sim = Sim::new(Options::default());
    let run = sim.submit(&spec(text));
    assert_ends(&mut sim, run, Phase::Failed, "[0]=Error read=absent");
    assert!(sim.tree(run).message.contains("the limit of 128 MiB"));
}

#[test]
fn an_output_that_reads_a_skipped_loop_takes_its_own_default() {
    let text = "
        templates:
        - name: main
          steps: [[{name: s, template: set, withItems: [0, 1], when: 'false', arguments: {parameters: [{name: to, value: x}]}}]]
          outputs:
            parameters:
            - {name: a, valueFrom: {parameter: '{{steps.s.outputs.parameters.p}}', default: own}}
            - {name: b, valueFrom: {expression: 'toJson([steps.s.outputs.result])', default: own}}
            - {name: c, valueFrom: {parameter: steps.s.outputs.parameters.p}}";
    check(&(text.to_owned() + &SET.replace("path: /p", "path: /p, default: theirs")), |sim, run| {
        sim.finish(run);
        let outputs = sim.node(run, "wf").data.outputs.clone();
        let values: Vec<_> = outputs.parameters.into_iter().filter_map(|output| output.value).collect();
        assert_eq!(values, ["own", "own", "theirs"]);
    });
}
