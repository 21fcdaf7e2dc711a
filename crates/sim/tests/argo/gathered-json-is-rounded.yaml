# Gathered parameters that are JSON go through floats, and gathered results keep their digits.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: gathered-json-is-rounded}
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - {name: each, template: give, withItems: [a, b]}
    - - name: read
        template: read
        arguments:
          parameters:
          - {name: text, value: "{{steps.each.outputs.parameters.o}} {{steps.each.outputs.parameters}} {{steps.each.outputs.result}}"}
  - name: give
    metadata:
      annotations:
        gives/o: '{"id": 9007199254740993, "more": [12345678901234567890, -9007199254740993, 3.10]}'
        gives/result: '{"id": 9007199254740993}'
    script: {image: busybox, command: [run], source: print}
    outputs: {parameters: [{name: o, valueFrom: {path: /o}}]}
  - name: read
    inputs: {parameters: [{name: text}]}
    container: {image: busybox, command: [run, "{{inputs.parameters.text}}"]}
