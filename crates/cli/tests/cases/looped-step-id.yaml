# why: The last step should print the id of the node [0], the group of the loop. It must be the id of a node in status.nodes.
# expect: {"phase": "Succeeded", "inputs": {"last.text": "looped-step-id-270477623"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: looped-step-id}
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - {name: each, template: say, withItems: [a, b], arguments: {parameters: [{name: text, value: "{{item}}"}]}}
    - - {name: last, template: say, arguments: {parameters: [{name: text, value: "{{steps.each.id}}"}]}}
  - name: say
    inputs: {parameters: [{name: text}]}
    container: {image: busybox, command: [echo, "{{inputs.parameters.text}}"]}
