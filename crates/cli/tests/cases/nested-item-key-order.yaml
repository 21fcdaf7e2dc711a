# why: The node should be named say(0:job:{"z":1,"a":2}), and get {"job":{"z":1,"a":2}}: Argo sorts only the outer keys of an item.
# expect: {"phase": "Succeeded", "inputs": {"say(0:job:{\"z\":1,\"a\":2}).text": "{\"job\":{\"z\":1,\"a\":2}}"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: nested-item-key-order}
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - name: say
        template: say
        arguments: {parameters: [{name: text, value: "{{item}}"}]}
        withParam: '[{"job": {"z": 1, "a": 2}}]'
  - name: say
    inputs: {parameters: [{name: text}]}
    container: {image: busybox, command: [echo, "{{inputs.parameters.text}}"]}
