# The progress of a group, a skipped step or a template counts all that runs after it.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: progress-counts-followers}
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - {name: skipped, template: pod, when: "false"}
    - - {name: both, template: both}
    - - {name: failing, template: failing, continueOn: {failed: true}}
    - - {name: last, template: pod}
  - name: both
    dag: {tasks: [{name: each, template: pod, withItems: [1, 2]}, {name: after, template: pod, depends: each}]}
  - name: pod
    container: {image: busybox, command: [run]}
  - name: failing
    metadata: {annotations: {exits: "1"}}
    retryStrategy: {limit: 1}
    container: {image: busybox, command: [run]}
