//! Steps, conditions, hooks, suspension and daemons.

use serde_json::json;
use tiphys_model::Phase;
use tiphys_model::mail::Edit;
use tiphys_sim::{Options, Sim};

use crate::{assert_ends, assert_phases, check, script, seconds};

#[test]
fn a_failed_step_lets_its_group_finish_and_ends_the_template() {
    let text = "
        templates:
        - name: main
          steps:
          - [{name: forgiven, continueOn: {failed: true}, <<exit 1>>}]
          - [{name: bad, <<exit 3>>}, {name: slow, <<sleep 60>>}]
          - [{name: never, template: pod}]";
    check(text, |sim, run| {
        assert_ends(
            sim,
            run,
            Phase::Failed,
            "forgiven=Failed [0]=Succeeded bad=Failed slow=Succeeded never=absent",
        );
        assert_eq!(sim.node(run, "bad").message, "main: Error (exit code 3)");
        let tree = sim.tree(run);
        let bad = tree.nodes.values().find(|node| node["displayName"] == "bad").unwrap();
        assert_eq!(tree.message, format!("child '{}' failed", bad["id"].as_str().unwrap()));
    });
}

#[test]
fn the_view_links_each_group_to_the_ends_of_the_one_before() {
    let text = "
        templates:
        - name: main
          steps:
          - [{name: a, template: pod, withItems: [x, z]}]
          - [{name: b, template: inner}]
        - name: inner
          dag: {tasks: [{name: c, template: pod}, {name: d, template: pod, depends: c}]}";
    check(text, |sim, run| {
        sim.finish(run);
        let nodes = sim.tree(run).nodes;
        let name = |id: &serde_json::Value| nodes[id.as_str().unwrap()]["displayName"].as_str().unwrap();
        let edges = nodes.values().flat_map(|node| {
            node["children"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|to| format!("{}>{}", name(&node["id"]), name(to)))
        });
        let mut edges: Vec<_> = edges.collect();
        edges.sort();
        assert_eq!(
            edges,
            ["[0]>a(0:x)", "[0]>a(1:z)", "[1]>b", "a(0:x)>[1]", "a(1:z)>[1]", "b>c", "c>d", "wf>[0]"]
        );
        assert_eq!(name(&nodes["wf"]["outboundNodes"][0]), "d");
        assert_eq!((&nodes["wf"]["type"], &nodes["wf"]["progress"]), (&json!("Steps"), &json!("4/4")));
    });
}

#[test]
fn endless_recursion_ends_in_an_error() {
    let text = "
        templates:
        - {name: main, steps: [[{name: again, template: main}]]}";
    check(text, |sim, run| {
        assert_eq!(sim.finish(run), Phase::Failed);
        let nodes = sim.tree(run).nodes;
        let deepest = nodes.values().find(|node| node["type"] == "Skipped").unwrap();
        assert_eq!(deepest["message"], "Maximum recursion depth exceeded: templates may nest 100 deep");
    });
}

#[test]
fn a_pod_that_a_policy_denies_is_an_error() {
    let text = "
        templates:
        - {name: main, steps: [[{name: a, <<deny>>}]]}";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Failed, "a=Error");
        assert_eq!(sim.node(run, "a").message, "denied by a policy");
    });
}

#[test]
fn the_exit_handler_sees_the_status_and_the_failures() {
    let text = r#"
        onExit: tidy
        templates:
        - {name: main, steps: [[{name: a, withSequence: {count: 2}, <<exit {{item}}>>}]]}
        - {name: tidy, steps: [[{name: b, withItems: [1, 2], <<echo {{workflow.status}} {{workflow.failures}}>>}]]}"#;
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Failed, "wf.onExit=Succeeded");
        let script = script(sim, run, "b(1:2)");
        let quoted = script.strip_prefix("echo Failed ").unwrap();
        let failures: Vec<serde_json::Value> =
            serde_json::from_str(&serde_json::from_str::<String>(quoted).unwrap()).unwrap();
        let names: Vec<_> = failures.iter().map(|failure| failure["displayName"].as_str().unwrap()).collect();
        assert_eq!(names, ["wf", "[0]", "a(1:1)"]);
    });
}

#[test]
fn a_failed_exit_handler_fails_a_workflow_but_not_a_step() {
    let text = "
        hooks: {exit: {<<exit 2>>}}
        templates:
        - name: main
          steps:
          - [{name: a, template: pod, hooks: {exit: {<<sleep 9; exit 1>>}}}]
          - [{name: b, template: pod}]";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Failed, "wf=Succeeded a.onExit=Failed wf.onExit=Failed");
        assert_eq!(sim.ran(run), ["wf[0].a", "wf[0].a.onExit", "wf[1].b", "wf.onExit"]);
        assert_eq!(sim.tree(run).message, "main: Error (exit code 2)");
    });
}

#[test]
fn lifecycle_hooks_fire_once_for_each_item_and_are_waited_for() {
    let text = r#"
        templates:
        - name: main
          steps:
          - - {name: a, withItems: [0, 1], <<sleep 2; exit {{item}}>>, hooks: {
                began: {expression: 'steps.a.status == "Running"', <<sleep 30>>},
                broke: {expression: 'steps.a.status == "Failed"', <<echo {{item}} {{steps.a.exitCode}}>>}}}"#;
    check(text, |sim, run| {
        let hooks = "a(0:0).hooks.began=Succeeded a(0:0).hooks.broke=absent a(1:1).hooks.broke=Succeeded";
        assert_ends(sim, run, Phase::Failed, hooks);
        assert_eq!(script(sim, run, "a(1:1).hooks.broke"), "echo 1 1");
        assert_eq!(sim.ran(run).len(), 5);
    });
}

#[test]
fn a_suspend_node_waits_for_its_duration_or_a_user() {
    let text = "
        templates:
        - name: main
          steps:
          - [{name: nap, template: nap}, {name: ask, template: ask}]
          - [{name: use, <<echo {{steps.ask.outputs.parameters.a}} {{steps.ask.outputs.parameters.b}}>>}]
        - {name: nap, suspend: {duration: 1m}}
        - name: ask
          suspend: {}
          outputs: {parameters: [{name: a, valueFrom: {supplied: {}}}, {name: b, valueFrom: {supplied: {}, default: B}}]}";
    check(text, |sim, run| {
        sim.pass(seconds(59));
        assert_phases(sim, run, "nap=Running ask=Running");
        sim.pass(seconds(600));
        assert_phases(sim, run, "nap=Succeeded ask=Running use=absent");
        let outputs = [("a".to_owned(), "A".to_owned())].into();
        sim.edit(run, "ask", Edit { phase: Some(Phase::Succeeded), outputs, ..Edit::default() });
        assert_ends(sim, run, Phase::Succeeded, "ask=Succeeded");
        assert_eq!(script(sim, run, "use"), "echo A B");
    });
}

#[test]
fn a_suspended_workflow_lets_pods_finish_and_starts_none() {
    let text = "
        parallelism: 1
        templates:
        - {name: main, steps: [[{name: a, withItems: [0, 1], <<sleep 10>>}]]}";
    check(text, |sim, run| {
        sim.pass(seconds(5));
        sim.pause(run, true);
        sim.pass(seconds(600));
        assert_phases(sim, run, "wf=Running a(0:0)=Succeeded a(1:1)=absent");
        sim.pause(run, false);
        assert_ends(sim, run, Phase::Succeeded, "a(1:1)=Succeeded");
    });
}

#[test]
fn daemons_serve_until_their_template_ends() {
    let text = "
        templates:
        - name: main
          steps:
          - [{name: one, template: daemon}, {name: many, template: daemon, withItems: [0, 1]}]
          - [{name: client, <<sleep 20>>}]
        - name: daemon
          daemon: true
          retryStrategy: {limit: 1}
          metadata: {annotations: {do: serve; linger 10}}
          container: {image: none}";
    check(text, |sim, run| {
        sim.pass(seconds(25));
        assert_phases(sim, run, "wf=Running client=Succeeded one(0)=Running many(1:1)(0)=Running");
        assert_ends(
            sim,
            run,
            Phase::Succeeded,
            "one=Succeeded one(0)=Succeeded one(1)=absent many(1:1)=Succeeded",
        );
    });
}

#[test]
fn a_hook_on_the_clock_fires_while_the_workflow_runs_and_a_broken_one_shows() {
    let text = "
        hooks:
          late: {expression: 'asFloat(workflow.duration) > 20', template: pod}
          broken: {expression: 'asInt(workflow.name) > 2', template: pod}
        templates:
        - {name: main, steps: [[{name: a, <<sleep 100>>}]]}";
    check(text, |sim, run| {
        sim.pass(seconds(30));
        assert_phases(sim, run, "a=Running wf.hooks.late=Succeeded");
        assert_ends(sim, run, Phase::Error, "a=Succeeded");
        assert!(sim.tree(run).message.contains("the expression of wf.hooks.broken failed"));
    });
}

#[test]
fn a_suspend_node_gives_its_constant_outputs() {
    let text = "
        templates:
        - {name: main, suspend: {duration: 1s}, outputs: {parameters: [{name: o, value: fixed}]}}";
    check(text, |sim, run| {
        assert_eq!(sim.finish(run), Phase::Succeeded);
        assert_eq!(sim.node(run, "wf").data.outputs.parameters[0].value.as_deref(), Some("fixed"));
    });
}

#[test]
fn a_steps_exit_hook_that_cannot_start_is_an_error_that_continue_on_does_not_forgive() {
    for hook in ["<<deny>>", "template: pod, expression: 'asInt(steps.a.status) > 0'"] {
        for items in ["", "withItems: [0, 1],"] {
            let text = format!(
                "
                templates:
                - name: main
                  steps:
                  - [{{name: a, template: pod, {items} continueOn: {{error: true}}, hooks: {{exit: {{{hook}}}}}}}]
                  - [{{name: b, template: pod}}]"
            );
            check(&text, |sim, run| {
                assert_ends(sim, run, Phase::Error, "[0]=Error b=absent");
                assert!(sim.tree(run).message.contains(".onExit"), "{}", sim.tree(run).message);
            });
        }
    }
}

#[test]
fn a_step_whose_outputs_or_pod_cannot_be_made_is_an_error_of_its_group() {
    for call in ["template: inner", "<<deny>>"] {
        let text = format!(
            "
            templates:
            - {{name: main, steps: [[{{name: a, withItems: [0, 1], continueOn: {{error: true}}, {call}}}]]}}
            - name: inner
              steps: [[{{name: s, template: pod}}]]
              outputs: {{parameters: [{{name: p, valueFrom: {{expression: 'asInt(steps.s.status)'}}}}]}}"
        );
        check(&text, |sim, run| {
            assert_ends(sim, run, Phase::Failed, "a(0:0)=Error");
            assert!(sim.tree(run).message.starts_with("step group deemed errored due to child wf[0].a(0:0)"));
        });
    }
}

#[test]
fn a_loop_over_the_failures_gives_them_only_to_the_shards_that_read_them() {
    for (call, is_copied) in [("template: pod", false), ("template: reader", true)] {
        let text = format!(
            "
            onExit: report
            templates:
            - {{name: main, steps: [[{{name: a, withItems: [0, 1], <<exit 1>>}}]]}}
            - {{name: report, steps: [[{{name: each, withParam: '{{{{=map(fromJSON(fromJSON(workflow.failures)), .phase)}}}}', {call}}}]]}}
            - {{name: reader, steps: [[{{name: read, <<echo {{{{=len(fromJSON(fromJSON(workflow.failures)))}}}}>>}}]]}}"
        );
        let mut sim = Sim::new(Options { shard_size: 1, ..Options::default() });
        let run = sim.submit(&crate::spec(&text));
        assert_ends(&mut sim, run, Phase::Failed, "each(3:Failed)=Succeeded");
        assert_eq!(
            sim.top_of_shard(run, "each(3:Failed)").data.vars.contains_key("workflow.failures"),
            is_copied
        );
        assert!(!is_copied || script(&sim, run, "read") == "echo 4");
    }
}
