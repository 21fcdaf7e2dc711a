//! Manual retry: what runs again, and what is kept.

use tiphys_model::{Halt, Phase, Summary};
use tiphys_sim::{Options, Sim};

use crate::{assert_ends, check, script, seconds, spec};

fn ran_since(sim: &Sim, run: tiphys_model::RunId, before: usize) -> Vec<&str> {
    let mut names = sim.ran(run).split_off(before);
    names.sort_unstable();
    names
}

#[test]
fn only_what_did_not_succeed_runs_again_and_so_does_the_exit_handler() {
    let text = "
        onExit: pod
        templates:
        - name: main
          dag:
            tasks:
            - {name: good, template: pod}
            - {name: nested, template: inner}
            - {name: after, template: pod, depends: nested && good}
        - name: inner
          steps:
          - [{name: first, template: pod}]
          - [{name: each, withItems: ['', flaky], <<{{item}}>>}]";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Failed, "each(1:flaky)=Failed after=Omitted");
        sim.retry(run, true, &[], &[]);
        assert_ends(
            sim,
            run,
            Phase::Succeeded,
            "each(1:flaky)=Succeeded after=Succeeded wf.onExit=Succeeded",
        );
        assert_eq!(ran_since(sim, run, 5), ["wf.after", "wf.nested[1].each(1:flaky)", "wf.onExit"]);
        assert_eq!(sim.node(run, "each(1:flaky)").pod().unwrap().suffix, 0, "the pod has its old name");
    });
}

#[test]
fn the_counts_of_a_long_workflows_last_steps_follow_a_retry() {
    let steps: String = (0..70).map(|index| format!("{{name: s{index}, template: pod}}, ")).collect();
    let text = format!(
        "
        templates:
        - name: main
          steps: [[{steps}], [{{name: each, withItems: ['', flaky], <<{{{{item}}}}>>}}]]"
    );
    check(&text, |sim, run| {
        let counts = |sim: &Sim| {
            let site = sim.node(run, "each(1:flaky)").site.unwrap();
            assert!(site >= Summary::FIRST_STEP_APART);
            [Phase::Succeeded, Phase::Failed].map(|phase| sim.summary(run).steps[&site].get(phase))
        };
        assert_eq!((sim.finish(run), counts(sim)), (Phase::Failed, [1, 1]));
        sim.retry(run, true, &[], &[]);
        assert_eq!((sim.finish(run), counts(sim)), (Phase::Succeeded, [2, 0]));
    });
}

#[test]
fn a_stopped_loop_goes_on_where_it_was() {
    let text = "
        parallelism: 1
        templates:
        - {name: main, steps: [[{name: a, withSequence: {count: 4}, <<sleep 10>>}]]}";
    check(text, |sim, run| {
        sim.pass(seconds(15));
        sim.halt(run, Halt::Stop);
        assert_ends(sim, run, Phase::Failed, "a(0:0)=Succeeded a(1:1)=Failed a(2:2)=absent");
        sim.retry(run, true, &[], &[]);
        assert_eq!(sim.finish(run), Phase::Succeeded);
        assert_eq!(sim.ran(run)[2..], ["wf[0].a(1:1)", "wf[0].a(2:2)", "wf[0].a(3:3)"]);
    });
}

#[test]
fn a_restarted_step_takes_all_that_followed_it_along() {
    let text = "
        templates:
        - name: main
          steps:
          - [{name: a, template: pod}]
          - [{name: b, template: pod}, {name: c, template: pod}]
          - [{name: d, template: pod, withItems: [0, 1]}]";
    check(text, |sim, run| {
        sim.finish(run);
        sim.retry(run, true, &["b"], &[]);
        assert_eq!(sim.finish(run), Phase::Succeeded);
        assert_eq!(ran_since(sim, run, 5), ["wf[1].b", "wf[2].d(0:0)", "wf[2].d(1:1)"]);
    });
}

#[test]
fn new_parameters_reach_the_steps_that_run_again() {
    let text = "
        arguments: {parameters: [{name: code, value: '1'}]}
        templates:
        - name: main
          inputs: {parameters: [{name: code}]}
          steps: [[{name: a, withItems: [0, 1], <<exit {{inputs.parameters.code}}>>}]]";
    check(text, |sim, run| {
        assert_eq!(sim.finish(run), Phase::Failed);
        sim.retry(run, true, &[], &[("code", "0")]);
        assert_ends(sim, run, Phase::Succeeded, "a(0:0)=Succeeded");
        assert_eq!(script(sim, run, "a(1:1)"), "exit 0");
    });
}

#[test]
fn a_retry_loads_only_the_shards_with_failures_and_their_ancestors() {
    let text = "
        templates:
        - {name: main, steps: [[{name: a, withSequence: {count: 200}, <<{{=item in ['7', '150'] ? 'flaky' : ''}}>>}]]}";
    let mut sim = Sim::new(Options { shard_size: 10, ..Options::default() });
    let run = sim.submit(&spec(text));
    assert_eq!((sim.finish(run), sim.shards()), (Phase::Failed, 21));
    sim.settle();
    let before = sim.loads().len();
    sim.retry(run, true, &[], &[]);
    assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Succeeded, 202));
    assert_eq!(sim.loads()[before..].iter().collect::<std::collections::BTreeSet<_>>().len(), 3);
}

#[test]
fn the_deadline_counts_from_the_retry() {
    let text = "
        activeDeadlineSeconds: 100
        templates:
        - {name: main, steps: [[{name: a, withItems: [0, 1], <<flaky>>}]]}";
    check(text, |sim, run| {
        sim.finish(run);
        sim.pass(seconds(500));
        sim.retry(run, true, &[], &[]);
        assert_eq!(sim.finish(run), Phase::Succeeded);
        assert!(sim.manifest(run, "a(1:1)")["spec"]["activeDeadlineSeconds"].as_i64() > Some(90));
    });
}

#[test]
fn a_loop_starts_afresh_only_if_a_new_parameter_changes_its_items() {
    let text = "
        arguments: {parameters: [{name: list, value: '[0, 1]'}]}
        templates:
        - name: main
          inputs: {parameters: [{name: list}]}
          steps: [[{name: a, withParam: '{{inputs.parameters.list}}', <<exit {{item}}>>}]]";
    check(text, |sim, run| {
        sim.finish(run);
        sim.retry(run, true, &[], &[("list", "[0,1]")]);
        assert_eq!((sim.finish(run), ran_since(sim, run, 2)), (Phase::Failed, vec!["wf[0].a(1:1)"]));
        sim.retry(run, true, &[], &[("list", "[0, 0, 0]")]);
        assert_ends(sim, run, Phase::Succeeded, "a(1:1)=absent a(2:0)=Succeeded");
    });
}

#[test]
fn a_result_is_not_memoized_under_the_key_from_before_the_retry() {
    let text = "
        arguments: {parameters: [{name: code, value: '1'}]}
        templates:
        - name: main
          inputs: {parameters: [{name: code}]}
          memoize: {key: 'k{{inputs.parameters.code}}', maxAge: 1h, cache: {configMap: {name: cache}}}
          steps: [[{name: a, <<exit {{inputs.parameters.code}}>>}]]";
    check(text, |sim, run| {
        sim.finish(run);
        sim.retry(run, true, &[], &[("code", "0")]);
        assert_eq!(sim.finish(run), Phase::Succeeded);
        let fresh = sim.submit(&spec(text));
        assert_eq!(sim.finish(fresh), Phase::Failed);
    });
}

#[test]
fn a_daemon_runs_again_before_the_step_that_needs_it_and_what_lies_between_is_kept() {
    let db = "{name: db, template: server}";
    let user =
        "name: user, template: inner, arguments: {parameters: [{name: id, value: '{{KIND.db.startedAt}}'}]}";
    let bodies = [
        format!("steps: [[{db}], [{{name: between, template: pod}}], [{{{user}}}]]").replace("KIND", "steps"),
        format!("dag: {{tasks: [{db}, {{name: between, depends: db, template: pod}}, {{depends: between, {user}}}]}}")
            .replace("KIND", "tasks"),
    ];
    for body in bodies {
        let text = format!(
            "
            templates:
            - {{name: main, {body}}}
            - name: inner
              inputs: {{parameters: [{{name: id}}]}}
              steps: [[{{name: each, withItems: ['', flaky], <<{{{{item}}}}; echo {{{{inputs.parameters.id}}}}>>}}]]
            - name: server
              daemon: true
              metadata: {{annotations: {{do: serve}}}}
              container: {{image: none, command: ['true']}}"
        );
        check(&text, |sim, run| {
            assert_ends(sim, run, Phase::Failed, "db=Succeeded each(1:flaky)=Failed");
            let before = script(sim, run, "each(1:flaky)");
            sim.pass(seconds(10));
            sim.retry(run, true, &[], &[]);
            assert_ends(sim, run, Phase::Succeeded, "db=Succeeded between=Succeeded each(1:flaky)=Succeeded");
            let again = sim.ran(run).split_off(4);
            assert!(
                matches!(again[..], [db, user] if db.ends_with(".db") && user.ends_with("flaky)")),
                "{again:?}"
            );
            let after = script(sim, run, "each(1:flaky)");
            assert!(after != before && !after.contains("{{"), "it sees the new daemon: {after}");
        });
    }
}

#[test]
fn a_random_input_of_a_template_that_goes_on_keeps_its_value() {
    let text = "
        templates:
        - name: main
          inputs: {parameters: [{name: id, value: '{{=sprig.uuidv4()}}'}]}
          steps: [[{name: a, <<echo {{inputs.parameters.id}}>>}], [{name: b, <<flaky; echo {{inputs.parameters.id}}>>}]]";
    check(text, |sim, run| {
        assert_eq!(sim.finish(run), Phase::Failed);
        sim.retry(run, true, &[], &[]);
        assert_eq!(sim.finish(run), Phase::Succeeded);
        assert_eq!(script(sim, run, "b"), format!("flaky; {}", script(sim, run, "a")));
    });
}

#[test]
fn the_hooks_of_a_retried_run_wait_for_its_lock() {
    let locked = |body: &str| format!("\nsynchronization: {{mutexes: [{{name: m}}]}}\ntemplates:\n{body}");
    let hooked = locked(
        "- name: main
  steps: [[{name: a, template: inner, hooks: {running: {expression: steps.a.status == 'Running', template: pod}}}]]
- {name: inner, steps: [[{name: b, <<sleep 2; flaky>>}]]}",
    );
    check(&hooked, |sim, run| {
        assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Failed, 2));
        sim.submit(&crate::spec(&locked("- {name: main, steps: [[{name: holder, <<sleep 100>>}]]}")));
        sim.pass(crate::seconds(5));
        sim.retry(run, true, &[], &[]);
        sim.pass(crate::seconds(30));
        assert_eq!(sim.ran(run).len(), 2);
        assert_eq!((sim.finish(run), sim.ran(run).len()), (Phase::Succeeded, 4));
    });
}
