# why: Should succeed: settings for Argo's GC pods can be ignored where no such pod runs.
# expect: {"phase": "Succeeded", "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: artifact-gc-account}
spec:
  entrypoint: main
  artifactGC: {strategy: OnWorkflowDeletion, serviceAccountName: cleaner, podMetadata: {labels: {a: b}}}
  templates:
  - name: main
    container: {image: busybox, command: ["true"]}
