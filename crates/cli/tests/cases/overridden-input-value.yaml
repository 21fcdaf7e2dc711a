# why: Should succeed: the input's own value names a step of the caller, and the argument replaces it, so it is never read.
# expect: {"phase": "Succeeded", "inputs": {"second.text": "a"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: overridden-input-value}
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - {name: first, template: say, arguments: {parameters: [{name: text, value: a}]}}
    - - {name: second, template: say, arguments: {parameters: [{name: text, value: "{{steps.first.outputs.result}}"}]}}
  - name: say
    inputs:
      parameters: [{name: text, value: "{{steps.first.outputs.result}}"}]
    container: {image: busybox, command: [echo, "{{inputs.parameters.text}}"]}
