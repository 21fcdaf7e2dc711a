# why: Should succeed: Argo expands inputs in a step's name, so a later step finds it by the expanded name.
# expect: {"phase": "Succeeded", "nodes": {"run-mon": "Succeeded", "after": "Succeeded"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: input-in-step-name}
spec:
  entrypoint: main
  templates:
  - name: main
    steps: [[{name: call, template: day, arguments: {parameters: [{name: day, value: mon}]}}]]
  - name: day
    inputs: {parameters: [{name: day}]}
    steps:
    - - {name: "run-{{inputs.parameters.day}}", template: say}
    - - {name: after, template: say, when: "{{steps.run-{{inputs.parameters.day}}.status}} == Succeeded"}
  - name: say
    container: {image: busybox, command: ["true"]}
