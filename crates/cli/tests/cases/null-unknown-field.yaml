# why: Should succeed: a field whose value is null is not set, known or not. Python clients write every field of their Kubernetes version so.
# expect: {"phase": "Succeeded", "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: null-unknown-field}
spec:
  entrypoint: main
  volumes: [{name: out, emptyDir: {}}]
  templates:
  - name: main
    container:
      image: busybox
      command: ["true"]
      working_dir: null
      volumeMounts: [{name: out, mountPath: /out, bindMountOptions: null}]
