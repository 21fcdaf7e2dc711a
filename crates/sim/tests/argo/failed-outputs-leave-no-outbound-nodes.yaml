# A DAG whose outputs fail has no outbound nodes, and gives none to the template around it.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: failed-outputs-leave-no-outbound-nodes}
spec:
  entrypoint: main
  templates:
  - name: main
    steps: [[{name: inner, template: inner}]]
  - name: inner
    dag: {tasks: [{name: skipped, template: pod, when: "false"}]}
    outputs: {parameters: [{name: o, valueFrom: {parameter: "{{tasks.skipped.outputs.parameters.o}}"}}]}
  - name: pod
    container: {image: busybox, command: [run]}
    outputs: {parameters: [{name: o, valueFrom: {path: /o}}]}
