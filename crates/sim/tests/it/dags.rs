//! DAGs.

use tiphys_model::Phase;
use tiphys_sim::{Options, Sim};

use crate::{assert_ends, check, spec};

#[test]
fn a_failure_omits_what_follows_and_other_branches_run_on() {
    let text = "
        templates:
        - name: main
          dag:
            tasks:
            - {name: a, <<exit 1>>}
            - {name: b, template: pod, depends: a}
            - {name: c, template: pod}
            - {name: d, template: pod, depends: b && c}";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Failed, "a=Failed b=Omitted c=Succeeded d=Omitted");
        assert_eq!(sim.node(run, "b").message, "omitted: depends condition not met");
    });
}

#[test]
fn a_failure_is_forgiven_if_what_follows_it_succeeds() {
    let text = "
        templates:
        - name: main
          dag:
            tasks:
            - {name: a, withItems: [0, 1], <<exit {{item}}>>}
            - {name: some, template: pod, depends: a.AnySucceeded}
            - {name: none, template: pod, depends: a.AllFailed}
            - {name: skipped, template: pod, when: 1 == 2}
            - {name: last, template: pod, depends: (some || none) && skipped}";
    check(text, |sim, run| {
        assert_ends(
            sim,
            run,
            Phase::Succeeded,
            "a=Failed some=Succeeded none=Omitted skipped=Skipped last=Succeeded",
        );
    });
}

#[test]
fn only_targets_and_their_ancestors_run() {
    let text = r#"
        arguments: {parameters: [{name: target, value: b}]}
        templates:
        - name: main
          dag:
            target: "{{workflow.parameters.target}}"
            tasks:
            - {name: a, template: pod}
            - {name: b, template: pod, dependencies: [a]}
            - {name: c, template: pod, dependencies: [b]}"#;
    check(text, |sim, run| assert_ends(sim, run, Phase::Succeeded, "a=Succeeded b=Succeeded c=absent"));
}

#[test]
fn scarce_slots_go_depth_first_from_the_leaves_in_name_order() {
    let text = "
        templates:
        - name: main
          parallelism: 1
          dag:
            tasks:
            - {name: z, template: pod}
            - {name: m, template: pod}
            - {name: a, template: pod, depends: m}";
    check(text, |sim, run| {
        sim.finish(run);
        assert_eq!(sim.ran(run), ["wf.m", "wf.a", "wf.z"]);
    });
}

#[test]
fn rows_written_grow_in_proportion_to_the_tasks() {
    let rows = |tasks: usize| {
        let task = |i: usize| format!("{{name: t{i}, template: pod, dependencies: [t{}]}}", (i - 1) / 2);
        let tasks = (1..tasks).map(task).collect::<Vec<_>>().join(", ");
        let mut sim = Sim::new(Options::default());
        let run = sim.submit(&spec(&format!(
            "\ntemplates:\n- {{name: main, dag: {{tasks: [{{name: t0, template: pod}}, {tasks}]}}}}"
        )));
        assert_eq!(sim.finish(run), Phase::Succeeded);
        sim.writes().0
    };
    let (small, large) = (rows(30), rows(300));
    assert!(large <= small * 11, "{small} rows for 30 tasks, and {large} for 300");
}
