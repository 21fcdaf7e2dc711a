# The parameters of a task with no items are a map of nils, so an output that reads them needs no default.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: empty-loop-outputs-as-map}
spec:
  entrypoint: main
  templates:
  - name: main
    dag: {tasks: [{name: each, template: pod, withParam: "[]"}]}
    outputs: {parameters: [{name: o, valueFrom: {expression: "toJson(tasks.each.outputs.parameters)", default: unused}}]}
  - name: pod
    container: {image: busybox, command: [run]}
    outputs: {parameters: [{name: p, valueFrom: {path: /p}}]}
