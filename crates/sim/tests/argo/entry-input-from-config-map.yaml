# An input that gets a workflow's parameter shows the ConfigMap which that came from.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: entry-input-from-config-map}
spec:
  entrypoint: main
  arguments: {parameters: [{name: text, valueFrom: {configMapKeyRef: {name: texts, key: first}}}]}
  templates:
  - name: main
    inputs: {parameters: [{name: text}]}
    container: {image: busybox, command: [run, "{{inputs.parameters.text}}", "{{inputs.parameters}}"]}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: texts, labels: {workflows.argoproj.io/configmap-type: Parameter}}
data: {first: stored}
