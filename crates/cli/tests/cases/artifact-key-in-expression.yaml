# why: An output's expression reads an artifact's key.
# expect: {"phase": "Succeeded", "outputs": {"use.out": "k/f"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: artifact-key-in-expression-
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - {name: inner, template: inner}
    - - {name: use, template: show, arguments: {parameters: [{name: text, value: "{{steps.inner.outputs.parameters.key}}"}]}}
  - name: inner
    steps: [[{name: s, template: keyed}]]
    outputs: {parameters: [{name: key, valueFrom: {expression: "steps.s.outputs.artifacts.f.S3.Key"}}]}
  - name: keyed
    container: {image: busybox, command: [sh, -c, "echo x > /tmp/f"]}
    outputs: {artifacts: [{name: f, path: /tmp/f, s3: {key: k/f}}]}
  - name: show
    inputs: {parameters: [{name: text}]}
    container:
      image: busybox
      command: [sh, -c, 'printf %s "$TEXT" > /tmp/out']
      env: [{name: TEXT, value: "{{inputs.parameters.text}}"}]
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out}}]}
