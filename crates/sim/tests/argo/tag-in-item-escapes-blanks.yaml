# A tag in a member of an item puts in Go's escapes for what is not printable, and those stay.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: tag-in-item-escapes-blanks}
spec:
  entrypoint: main
  templates:
  - name: main
    inputs: {parameters: [{name: text, value: "a\u00a0b\u200bé"}]}
    steps:
    - - name: each
        template: read
        withItems:
        - {tag: "{{inputs.parameters.text}}"}
        - {tag: "{{=inputs.parameters.text}}"}
        - {tag: "a\u00a0b"}
        arguments: {parameters: [{name: text, value: "{{item.tag}} {{item}}"}]}
  - name: read
    inputs: {parameters: [{name: text}]}
    container: {image: busybox, command: [run, "{{inputs.parameters.text}}"]}
