//! The wrapped command: its exit code, its signals and its outputs.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tiphys_model::exec;

use crate::harness::{Pod, Running, eventually, read};

fn signal(running: &Running, signal: Signal) {
    kill(Pid::from_raw(running.child.id().cast_signed()), signal).unwrap();
}

#[test]
fn a_scripts_output_is_its_result_and_still_its_log() {
    let pod = Pod::new(json!({"script": "echo \"é $1\"; echo; echo noise >&2", "result": true}));
    let ended = pod.run(&["sh"]).succeeded();
    assert_eq!((ended.report.outputs.result.unwrap().as_str(), ended.stdout.as_str()), ("é \n", "é \n\n"));
}

#[test]
fn the_exit_code_and_the_commands_own_message_are_kept() {
    let task = json!({"parameters": [{"name": "left", "path": "a"}, {"name": "not-left", "path": "b"}]});
    let ended = Pod::new(task.clone()).shell("echo 1 > a; echo why > $TIPHYS_TERMINATION_LOG; exit 3");
    ended.assert_says(3, "why");
    assert_eq!(ended.parameter("left"), "1");
    assert_eq!(Pod::new(task.clone()).shell("kill -9 $$").code, 137);
    Pod::new(task).run(&["no-such-program"]).assert_says(127, "cannot run no-such-program");
}

#[test]
fn a_missing_parameter_takes_its_default_or_is_an_error() {
    let ended = Pod::new(json!({"parameters": [{"name": "p", "path": "p", "default": ""}]})).shell("true");
    assert_eq!(ended.succeeded().parameter("p"), "");
    let ended = Pod::new(json!({"parameters": [{"name": "p", "path": "gone"}]})).shell("true");
    ended.assert_says(64, "outputs.parameters.p: gone: No such file");
    assert!(ended.report.command_succeeded);
}

#[test]
fn outputs_past_the_limit_fail_the_step_and_are_not_cut() {
    let write = format!("head -c {} /dev/zero", exec::MAX_OUTPUT_BYTES + 1);
    let ended = Pod::new(json!({"result": true})).shell(&write);
    ended.assert_says(64, "outputs.result: a step's result and parameters may hold 64 MiB");
    assert_eq!(ended.report.outputs.result, None);
    let with_default = Pod::new(json!({"parameters": [{"name": "p", "path": "p", "default": "d"}]}));
    with_default.shell(&format!("{write} > p")).assert_says(64, "64 MiB");
}

#[test]
fn a_signal_reaches_the_command_and_outputs_are_still_gathered() {
    let pod = Pod::new(json!({"result": true}));
    pod.init().succeeded();
    let running =
        pod.start_shell("main", "trap 'echo bye; exit 7' TERM; touch up; while :; do sleep 0.05; done");
    eventually(|| pod.path("up").exists());
    signal(&running, Signal::SIGTERM);
    let ended = running.wait();
    assert_eq!((ended.code, ended.report.outputs.result.as_deref()), (7, Some("bye")));
}

#[test]
fn a_background_process_that_holds_the_pipe_does_not_hold_the_step() {
    let pod = Pod::new(json!({"result": true}));
    // It ends when the pod's directory is removed.
    let ended = pod.shell("touch on; (while [ -e on ]; do sleep 0.1; done) 2>/dev/null & echo done");
    assert_eq!(ended.succeeded().report.outputs.result.unwrap(), "done");
}

#[test]
fn the_command_does_not_inherit_the_executors_secrets() {
    let pod = Pod::new(json!({"result": true})).with(&exec::secret_variable("s", "k"), "hunter2");
    assert_eq!(pod.shell("env | grep -c hunter2; true").report.outputs.result.unwrap(), "0");
}

#[test]
fn words_too_large_for_a_program_reach_it_as_files() {
    let big = "x".repeat(200 << 10);
    let code = format!("X={big}; echo ${{#X}} $(wc -c < ${{1#@}}) $(wc -c < ${{BIG#@}}) $SMALL");
    let process = json!({"args": ["-c", code, "name", big], "env": [["BIG", big], ["SMALL", "$(OWN)"]]});
    let pod = Pod::without_task().with("OWN", "expanded");
    std::fs::create_dir(pod.path("pod")).unwrap();
    let task = json!({"messageLimit": 2048, "result": true, "processes": {"main": process}});
    std::fs::write(pod.path("pod").join(exec::TASK_FILE), task.to_string()).unwrap();
    assert_eq!(pod.run(&["sh"]).succeeded().report.outputs.result.unwrap(), "204800 204800 204800 expanded");
}

#[test]
fn members_run_in_order_and_any_may_write_the_outputs() {
    let processes = json!({"a": {"retries": 2}, "main": {"after": ["a"]}, "z": {"after": ["main"]}});
    let pod = Pod::new(json!({"processes": processes, "parameters": [{"name": "order", "path": "order"}]}));
    pod.init().succeeded();
    let z = pod.start_shell("z", "printf z >> order");
    let main = pod.start_shell("main", "printf m >> order");
    pod.start_shell("a", "printf a >> order; [ $(cat order) = aa ]").wait().succeeded();
    z.wait().succeeded();
    assert_eq!(main.wait().succeeded().parameter("order"), "aamz");
}

#[test]
fn a_member_that_fails_or_is_killed_leaves_nobody_waiting() {
    let processes = json!({"fails": {}, "dies": {}, "b": {"after": ["fails"]}, "c": {"after": ["dies"]}});
    let pod = Pod::new(json!({"processes": processes}));
    pod.init().succeeded();
    let (b, c) = (pod.start_shell("b", "echo b >> ran"), pod.start_shell("c", "echo c >> ran"));
    assert_eq!(pod.start_shell("fails", "echo fails >> ran; exit 2").wait().code, 2);
    let mut dies = pod.start_shell("dies", "touch on; while [ -e on ]; do sleep 0.1; done");
    eventually(|| pod.path("on").exists());
    dies.child.kill().unwrap();
    dies.child.wait().unwrap();
    b.wait().assert_says(64, "dependency \"fails\" exited with non-zero code: 2");
    c.wait().assert_says(64, "dependency \"dies\" did not run to its end");
    assert_eq!(read(pod.path("ran")), "fails\n");
}

#[test]
fn a_member_that_is_waiting_ends_on_sigterm() {
    let pod = Pod::new(json!({"processes": {"never": {}, "main": {"after": ["never"]}}}));
    pod.init().succeeded();
    let running = pod.start_shell("main", "true");
    eventually(|| pod.path("pod/main.exit").exists());
    signal(&running, Signal::SIGTERM);
    assert_eq!(running.wait().code, 143);
}
