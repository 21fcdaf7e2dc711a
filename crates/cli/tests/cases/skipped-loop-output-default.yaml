# report: https://github.com/argoproj/argo-workflows/issues/16793
# why: The output of a loop whose items were all skipped takes the producer's default, as it does for a loop of one.
# expect: {"phase": "Succeeded", "outputs": {"after-one.out": "fallback", "after-two.out": "fallback"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: skipped-loop-output-default-
spec:
  entrypoint: main
  templates:
  - name: main
    dag:
      tasks:
      - {name: one, template: produce, withItems: [a], when: "false"}
      - {name: two, template: produce, withItems: [a, b], when: "false"}
      - {name: after-one, depends: one, template: show, arguments: {parameters: [{name: text, value: "{{tasks.one.outputs.parameters.out}}"}]}}
      - {name: after-two, depends: two, template: show, arguments: {parameters: [{name: text, value: "{{tasks.two.outputs.parameters.out}}"}]}}
  - name: produce
    container: {image: busybox, command: [sh, -c, "echo x > /tmp/out"]}
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out, default: fallback}}]}
  - name: show
    inputs: {parameters: [{name: text}]}
    container:
      image: busybox
      command: [sh, -c, 'printf %s "$TEXT" > /tmp/out']
      env: [{name: TEXT, value: "{{inputs.parameters.text}}"}]
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out}}]}
