//! `retryStrategy`, and the replacement of pods that never ran.

use tiphys_model::Phase;

use crate::{assert_ends, assert_phases, check, script, seconds};

fn retried(strategy: &str, script: &str) -> String {
    format!(
        "
        templates:
        - {{name: main, steps: [[{{name: a, template: retried}}]]}}
        - name: retried
          retryStrategy: {strategy}
          metadata: {{annotations: {{do: \"{script}\"}}}}
          container: {{image: none}}"
    )
}

#[test]
fn each_attempt_sees_the_one_before() {
    let text = retried(
        "{limit: 5}",
        "exit {{=asInt(retries) < 2 ? 7 : 0}}; echo {{lastRetry.exitCode}} {{lastRetry.status}}",
    );
    check(&text, |sim, run| {
        assert_ends(sim, run, Phase::Succeeded, "a=Succeeded a(1)=Failed a(2)=Succeeded a(3)=absent");
        assert_eq!(
            [script(sim, run, "a(0)"), script(sim, run, "a(2)")],
            ["exit 7; echo 0 ", "exit 0; echo 7 Failed"]
        );
    });
}

#[test]
fn the_first_rule_that_refuses_gives_the_message() {
    let expression = r#"{limit: 1, expression: 'lastRetry.status == "Error" or (lastRetry.status == "Failed" and asInt(lastRetry.exitCode) in [255,137,143])'}"#;
    for (strategy, script, attempts, message) in [
        ("{limit: 2}", "exit 1", 3, "No more retries left"),
        ("{limit: 2, retryPolicy: OnError}", "exit 1", 1, "main: Error (exit code 1)"),
        ("{limit: 2, retryPolicy: OnTransientError}", "exit 1", 1, "main: Error (exit code 1)"),
        (expression, "exit 255", 2, "No more retries left"),
        (expression, "exit 1", 1, "retryStrategy.expression evaluated to false"),
        (
            "{backoff: {duration: 10s, factor: 2, maxDuration: 1m}}",
            "exit 1",
            3,
            "Backoff would exceed max duration limit",
        ),
        ("{backoff: {duration: 1s, maxDuration: 1m}}", "sleep 100; exit 1", 1, "Max duration limit exceeded"),
    ] {
        check(&retried(strategy, script), |sim, run| {
            assert_ends(sim, run, Phase::Failed, "a=Failed");
            assert_eq!(
                (sim.ran(run).len(), sim.node(run, "a").message.as_str()),
                (attempts, message),
                "{strategy}"
            );
        });
    }
}

#[test]
fn backoff_grows_to_its_cap() {
    check(&retried("{limit: 3, backoff: {duration: 10s, factor: 3, cap: 40s}}", "exit 1"), |sim, run| {
        sim.pass(seconds(35));
        assert_phases(sim, run, "a=Running a(1)=Failed a(2)=absent");
        assert_eq!(sim.node(run, "a").message, "Backoff for 30 seconds");
        sim.finish(run);
        assert!((78..84).contains(&sim.elapsed().as_secs()), "{:?}", sim.elapsed());
    });
}

#[test]
fn an_attempt_avoids_the_hosts_of_those_before() {
    check(&retried("{limit: 1, affinity: {nodeAntiAffinity: {}}}", "exit 1"), |sim, run| {
        sim.finish(run);
        let host = sim.node(run, "a(0)").pod().unwrap().host.clone().unwrap();
        assert!(sim.manifest(run, "a(1)")["spec"]["affinity"].to_string().contains(&format!("[\"{host}\"]")));
    });
}

#[test]
fn a_pod_that_is_turned_away_is_replaced_three_times_and_an_evicted_one_never() {
    let text = "
        templates:
        - {name: main, steps: [[{name: thrice, <<reject 3>>}, {name: always, <<reject 4>>}, {name: evicted, <<evict>>}]]}";
    check(text, |sim, run| {
        assert_ends(sim, run, Phase::Failed, "thrice=Succeeded always=Failed evicted=Failed");
        let pods = ["thrice", "always", "evicted"]
            .map(|name| sim.node(run, name).pod().map(|pod| (pod.replaced, pod.suffix)));
        assert_eq!(pods, [Some((3, 0)), Some((3, 0)), Some((0, 0))]);
        assert!(sim.node(run, "always").message.contains("DiskPressure"));
    });
}

#[test]
fn an_attempt_of_a_template_avoids_the_hosts_on_which_its_loops_failed_in_any_shard() {
    let text = "
        templates:
        - name: main
          retryStrategy: {limit: 1, affinity: {nodeAntiAffinity: {}}}
          steps: [[{name: 'try{{retries}}', withItems: [0, 1, 1], <<exit {{item}}>>}]]";
    check(text, |sim, run| {
        sim.finish(run);
        let affinity = sim.manifest(run, "try1(0:0)")["spec"]["affinity"].to_string();
        let is_avoided = |name| {
            let host = sim.node(run, name).pod().unwrap().host.clone().unwrap();
            affinity.contains(&format!("\"{host}\""))
        };
        assert_eq!(["try0(1:1)", "try0(2:1)"].map(is_avoided), [true, true], "{affinity}");
    });
}

#[test]
fn attempts_that_fail_before_any_pod_are_paced_and_a_terminate_ends_them_at_once() {
    let text = "
        arguments: {parameters: [{name: branch, value: release-1.2.x}]}
        templates:
        - name: main
          retryStrategy: {retryPolicy: Always}
          steps: [[{name: build, template: pod, when: '{{workflow.parameters.branch}} == main'}]]";
    check(text, |sim, run| {
        sim.pass(seconds(3600));
        assert!(sim.summary(run).nodes < 100, "{} nodes", sim.summary(run).nodes);
        let waiting = &sim.summary(run).waits[&tiphys_model::Wait::Backoff].message;
        assert!(waiting.contains("keep failing at once") && waiting.contains("release-1.2.x"), "{waiting}");
        sim.halt(run, tiphys_model::Halt::Terminate);
        sim.pass(seconds(2));
        assert_eq!(sim.phase(run), Phase::Failed);
    });
}

#[test]
fn a_manual_retry_of_the_last_attempt_still_avoids_the_hosts_of_those_before() {
    let text = "
        templates:
        - name: main
          retryStrategy: {limit: 1, affinity: {nodeAntiAffinity: {}}}
          steps: [[{name: 'try{{retries}}', withItems: [0, 1], <<flaky>>}]]";
    check(text, |sim, run| {
        sim.finish(run);
        sim.retry(run, true, &[], &[]);
        assert_ends(sim, run, Phase::Succeeded, "try0(0:0)=Failed try1(0:0)=Succeeded");
        let host = sim.node(run, "try0(0:0)").pod().unwrap().host.clone().unwrap();
        let affinity = sim.manifest(run, "try1(0:0)")["spec"]["affinity"].to_string();
        assert!(affinity.contains(&format!("\"{host}\"")), "{affinity} lacks {host}");
    });
}
