# why: Should succeed, with a warning: Argo's controller ignores a field that it does not know. Only its CLI refuses one.
# expect: {"phase": "Succeeded", "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: unknown-field}
spec:
  entrypoint: main
  parameters: [{name: stray, value: x}]
  templates:
  - name: main
    container: {image: busybox, command: ["true"]}
