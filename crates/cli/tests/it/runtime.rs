//! What a pod is when `tiphys run` makes it of local processes.

use std::path::Path;

use nix::sys::signal::{Signal, kill};

use crate::local::{Bench, can_mount, eventually, has_ended};

#[test]
fn variables_come_from_the_manifest_and_not_from_our_environment() {
    let bench = Bench::with(
        r#"
  templates:
  - name: main
    container:
      image: busybox
      envFrom: [{prefix: ALL_, configMapRef: {name: settings}}]
      env:
      - {name: COLOUR, valueFrom: {configMapKeyRef: {name: settings, key: colour}}}
      - {name: WORD, valueFrom: {secretKeyRef: {name: words, key: first}}}
      - {name: NONE, valueFrom: {secretKeyRef: {name: absent, key: any, optional: true}}}
      - {name: POD, valueFrom: {fieldRef: {fieldPath: "metadata.labels['workflows.argoproj.io/workflow']"}}}
      - {name: BOTH, value: "$(COLOUR)-$(WORD)"}
      command: [sh, -c, 'echo "$0 $ALL_colour $POD ${NONE-unset} ${CARGO_MANIFEST_DIR-clean}."', "$(BOTH)"]
---
{kind: ConfigMap, metadata: {name: settings}, data: {colour: red}}
---
{kind: Secret, metadata: {name: words}, data: {first: b3Blbg==}}
"#,
    );
    let summary = bench.run("").exits(0).stdout;
    assert!(summary.contains("| red-open red wf unset clean."), "{summary}");
}

#[test]
fn a_member_of_a_container_set_that_cannot_start_leaves_nobody_waiting() {
    let bench = Bench::with(
        r#"
  templates:
  - name: main
    containerSet:
      containers:
      - {name: first, image: busybox, command: ["true"], envFrom: [{secretRef: {name: absent}}]}
      - {name: main, image: busybox, command: ["true"], dependencies: [first]}
"#,
    );
    let finished = bench.run("-o json").exits(1);
    assert!(finished.stdout.contains("absent"), "{finished:?}");
}

#[test]
fn a_pod_has_its_own_tmp_and_volumes_even_when_the_state_lies_in_tmp() {
    if !can_mount() {
        return;
    }
    let bench = Bench::with(
        r#"
  volumeClaimTemplates:
  - {metadata: {name: shared}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
  volumes: [{name: own, emptyDir: {}}, {name: settings, configMap: {name: settings}}]
  templates:
  - name: main
    steps: [[{name: first, template: work}], [{name: second, template: work}]]
  - name: work
    initContainers:
    - {name: prepare, image: busybox, command: [sh, -c, "echo init >> /tiphys-own/file"], mirrorVolumeMounts: true}
    script:
      image: busybox
      workingDir: /usr/tiphys-work
      volumeMounts:
      - {name: shared, mountPath: /var/tiphys-shared}
      - {name: own, mountPath: /tiphys-own}
      - {name: settings, mountPath: /etc/tiphys-colour, subPath: colour, readOnly: true}
      command: [sh, -e]
      source: |
        echo tmp >> /tmp/file; echo here >> file; echo claim >> /var/tiphys-shared/file
        if touch /etc/tiphys-colour; then exit 1; fi
        echo $(cat /tmp/file file /tiphys-own/file /var/tiphys-shared/file /etc/tiphys-colour)
---
{kind: ConfigMap, metadata: {name: settings}, data: {colour: red}}
"#,
    );
    let state = tempfile::tempdir_in("/tmp").unwrap();
    let summary = bench.run(&format!("--state {}", state.path().display())).exits(0).stdout;
    assert!(summary.contains("| tmp here init claim red\n"), "{summary}");
    assert!(summary.contains("| tmp here init claim claim red\n"), "{summary}");
    for mount_point in ["/tiphys-own", "/var/tiphys-shared", "/etc/tiphys-colour", "/usr/tiphys-work"] {
        assert!(!Path::new(mount_point).exists(), "{mount_point}");
    }
}

#[test]
fn a_deadline_kills_a_pod_that_ignores_sigterm_and_all_that_it_started() {
    let bench = Bench::with(
        r#"
  podSpecPatch: '{"terminationGracePeriodSeconds": 1}'
  templates:
  - name: main
    activeDeadlineSeconds: 3
    container:
      image: busybox
      command: [sh, -c, "trap '' TERM; cd $BENCH; sleep 600 & echo $! >> pids; setsid sleep 600 & echo $! >> pids; wait"]
"#,
    );
    let workflow = bench.run("-o json").exits(1).workflow();
    assert!(
        workflow.node("wf")["message"].as_str().unwrap().contains("deadline"),
        "{:?}",
        workflow.outline()
    );
    assert_eq!(bench.lines("pids").iter().map(has_ended).collect::<Vec<_>>(), [true, true]);
}

#[test]
fn daemons_become_ready_and_take_no_room_from_the_steps_that_use_them() {
    let bench = Bench::with(
        r#"
  templates:
  - name: main
    steps: [[{name: server, template: server}], [{name: client, template: client}]]
  - name: server
    daemon: true
    container:
      image: busybox
      command: [sh, -c, "sleep 0.5; touch $BENCH/ready; exec sleep 600"]
      readinessProbe: {exec: {command: [test, -e, $BENCH/ready]}}
  - name: client
    sidecars: [{name: helper, image: busybox, command: [sh, -c, "touch $BENCH/helped; exec sleep 600"]}]
    container: {image: busybox, command: [sh, -ec, "cd $BENCH; test -e ready; until [ -e helped ]; do sleep 0.1; done"]}
"#,
    );
    bench.run("--runtime simulated").exits(0);
    assert!(!bench.path("ready").exists());
    bench.run("--max-pods 1").exits(0);
}

#[test]
fn no_more_pods_run_at_once_than_are_allowed() {
    let bench = Bench::with(
        r#"
  templates:
  - name: main
    steps: [[{name: item, template: alone, withSequence: {count: "6"}}]]
  - name: alone
    container: {image: busybox, command: [sh, -ec, "mkdir $BENCH/taken; sleep 0.1; rmdir $BENCH/taken"]}
"#,
    );
    bench.run("--max-pods 1 --shard-size 2").exits(0);
}

#[test]
fn a_container_that_cannot_start_says_why() {
    let bench = Bench::with(
        r#"
  templates:
  - name: main
    steps: [[{name: a, template: absent}, {name: b, template: no-command}, {name: c, template: no-secret}]]
  - name: absent
    container: {image: busybox, command: [no-such-program]}
  - name: no-command
    container: {image: busybox}
  - name: no-secret
    container: {image: busybox, command: ["true"], envFrom: [{secretRef: {name: keys}}]}
"#,
    );
    let summary = bench.run("").exits(1).stdout;
    for cause in [r#""no-such-program" is not installed"#, "needs a `command`", r#"Secret "keys" not found"#]
    {
        assert!(summary.contains(cause), "{summary}");
    }
}

#[test]
fn a_pod_whose_supervisor_is_killed_fails() {
    let bench =
        Bench::with("\n  templates: [{name: main, container: {image: busybox, command: [sleep, '600']}}]");
    let running = bench.start("--state state -o json");
    let process = || {
        let pod = std::fs::read_to_string(bench.path("state/objects/pods/default/wf")).ok()?;
        pod.split_once("process://")?.1.split('"').next().map(String::from)
    };
    eventually("the pod runs", || process().is_some());
    let process = process().unwrap();
    running
        .children("local-pod\0/")
        .into_iter()
        .for_each(|supervisor| kill(supervisor, Signal::SIGKILL).unwrap());
    assert_eq!(running.finish().exits(1).workflow().output("wf", "exitCode"), "255");
    eventually("its process ends", || has_ended(&process));
}

#[test]
fn artifacts_and_large_results_pass_between_pods_and_overwrite_nothing() {
    if !can_mount() {
        return;
    }
    let bench = Bench::with(
        r#"
  templates:
  - name: main
    steps:
    - - {name: make, template: make}
    - - name: use
        template: use
        arguments:
          parameters: [{name: big, value: "{{steps.make.outputs.result}}"}]
          artifacts: [{name: file, from: "{{steps.make.outputs.artifacts.file}}"}]
  - name: make
    outputs: {artifacts: [{name: file, path: /tmp/file}]}
    script: {image: busybox, command: [sh], source: "echo kept > /tmp/file; head -c 300000 /dev/zero | tr '\\0' x"}
  - name: use
    inputs: {parameters: [{name: big}], artifacts: [{name: file, path: $BENCH/input}]}
    script: {image: busybox, command: [sh], source: "big={{inputs.parameters.big}}; echo $(cat $BENCH/input) ${#big}"}
"#,
    );
    bench.write("input", "the machine's own");
    let summary = bench.run("").exits(0).stdout;
    assert!(summary.contains("| kept 300000\n"), "{summary}");
    assert_eq!(bench.lines("input"), ["the machine's own"]);
}

#[test]
fn a_step_reports_its_own_progress() {
    let bench = Bench::with(
        r#"
  templates:
  - name: main
    script: {image: busybox, command: [sh], source: "echo 7/10 > $ARGO_PROGRESS_FILE; exit 1"}
"#,
    );
    assert_eq!(bench.run("-o json").exits(1).workflow().node("wf")["progress"], "7/10");
}

/// Where the kernel refuses a namespace, as in most containers.
fn run_without_mounts(bench: &Bench) -> crate::local::Finished {
    let limits =
        "echo 0 | tee /proc/sys/user/max_mnt_namespaces /proc/sys/user/max_user_namespaces >/dev/null";
    let mut command = std::process::Command::new("unshare");
    command.args([
        "--user",
        "--map-root-user",
        "sh",
        "-ec",
        &format!("{limits}; exec \"$0\" run workflow.yaml -o json"),
    ]);
    bench.spawn(command.arg(crate::local::TIPHYS)).finish()
}

/// Odd items write no output, and must not be given another's.
fn items_writing_to(path: &str, scratch: &str) -> Bench {
    Bench::with(&format!(
        r#"
  templates:
  - name: main
    steps: [[{{name: item, template: item, withSequence: {{count: "8"}}, arguments: {{parameters: [{{name: i, value: "{{{{item}}}}"}}]}}}}]]
  - name: item
    inputs: {{parameters: [{{name: i}}]}}
    outputs: {{parameters: [{{name: out, valueFrom: {{path: {path}, default: none}}}}]}}
    container:
      image: busybox
      command: [sh, -c, 'echo $0 > {scratch}; [ $(($0 % 2)) = 1 ] || cat {scratch} > {path}; sleep 0.2', "{{{{inputs.parameters.i}}}}"]
"#
    ))
}

#[track_caller]
fn assert_own_outputs(finished: crate::local::Finished) {
    let workflow = finished.exits(0).workflow();
    let outputs: Vec<_> = (0..8).map(|n| workflow.output(&format!("item({n}:{n})"), "out")).collect();
    assert_eq!(outputs, ["0", "none", "2", "none", "4", "none", "6", "none"]);
}

#[test]
fn steps_whose_paths_collide_get_their_own_outputs_and_leave_the_machines_files_alone() {
    if !can_mount() {
        return;
    }
    let [ours, scratch] = [(); 2].map(|()| tempfile::NamedTempFile::new_in("/tmp").unwrap().into_temp_path());
    std::fs::write(&ours, "the machine's own").unwrap();
    let finished = run_without_mounts(&items_writing_to(ours.to_str().unwrap(), scratch.to_str().unwrap()));
    assert!(finished.stderr.contains("no mount namespace"), "{finished:?}");
    assert_own_outputs(finished);
    assert_eq!(std::fs::read_to_string(&ours).unwrap(), "the machine's own");

    // With a mount namespace, the machine's folders are still shared.
    assert_own_outputs(items_writing_to("$BENCH/out", "/tmp/scratch").run("-o json"));
}

#[test]
fn a_volume_that_cannot_be_mounted_fails_its_step() {
    if !can_mount() {
        return;
    }
    let bench = Bench::with(
        r#"
  volumes: [{name: work, emptyDir: {}}]
  templates: [{name: main, container: {image: busybox, command: ["true"], volumeMounts: [{name: work, mountPath: /mnt}]}}]
"#,
    );
    let workflow = run_without_mounts(&bench).exits(1).workflow();
    assert!(
        workflow.outline()["wf"].contains(r#"cannot mount the volume "work""#),
        "{:?}",
        workflow.outline()
    );
}

#[test]
fn a_sidecar_is_stopped_with_the_step_and_fails_it_by_failing() {
    let bench = Bench::with(
        r#"
  templates:
  - {name: main, steps: [[{name: serves, template: serves}, {name: fails, template: fails}]]}
  - name: serves
    script: {image: busybox, command: [sh], source: "true"}
    sidecars: [{name: side, image: busybox, command: [sleep, "600"]}]
    podSpecPatch: '{containers: [{name: proxy, image: busybox, command: [sleep, "600"]}]}'
  - name: fails
    container: {image: busybox, command: [sh, -c, "until [ -e $BENCH/failed ]; do sleep 0.1; done; sleep 1"]}
    sidecars: [{name: side, image: busybox, command: [sh, -c, "touch $BENCH/failed; exit 3"]}]
"#,
    );
    let outline = bench.run("-o json").exits(1).workflow().outline();
    assert_eq!(
        [&outline["wf[0].serves"], &outline["wf[0].fails"]],
        ["Succeeded ", "Failed side: Error (exit code 3)"]
    );
}

#[test]
fn a_workflow_that_was_exported_after_its_end_runs_again() {
    let bench = Bench::with(
        "\n  templates: [{name: main, container: {image: busybox, command: [sh, -c, 'echo >> $BENCH/ran']}}]",
    );
    let mut exported = bench.run("-o json").exits(0).workflow().0;
    exported["metadata"]["labels"]["workflows.argoproj.io/completed"] = "true".into();
    bench.write("workflow.yaml", &exported.to_string());
    bench.run("").exits(0);
    assert_eq!(bench.lines("ran").len(), 2);
}
