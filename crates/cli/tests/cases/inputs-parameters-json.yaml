# why: inputs.parameters is the whole list, with defaults and descriptions.
# expect: {"phase": "Succeeded", "outputs": {"use.out": "[{\"name\":\"a\",\"default\":\"1\",\"value\":\"1\",\"description\":\"d\"}]"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: inputs-parameters-json-
spec:
  entrypoint: main
  templates:
  - name: main
    inputs: {parameters: [{name: a, default: "1", description: d}]}
    steps: [[{name: use, template: show, arguments: {parameters: [{name: text, value: "{{inputs.parameters}}"}]}}]]
  - name: show
    inputs: {parameters: [{name: text}]}
    container:
      image: busybox
      command: [sh, -c, 'printf %s "$TEXT" > /tmp/out']
      env: [{name: TEXT, value: "{{inputs.parameters.text}}"}]
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out}}]}
