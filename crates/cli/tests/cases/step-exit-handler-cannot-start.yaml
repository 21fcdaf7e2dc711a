# why: Should end as Error: Kubernetes refuses the pod of the step's exit handler, whose name has a capital.
# expect: {"phase": "Error", "nodes": {"work": "Succeeded"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: step-exit-handler-cannot-start}
spec:
  entrypoint: main
  templates:
  - name: main
    steps: [[{name: work, template: work, onExit: cleanUp}]]
  - {name: work, container: {image: busybox, command: ["true"]}}
  - {name: cleanUp, container: {image: busybox, command: ["true"]}}
