# why: Should succeed: every pod of Argo has the volume tmp-dir-argo, so a patch may mount it.
# expect: {"phase": "Succeeded", "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: patch-mounts-argos-volume}
spec:
  entrypoint: main
  templates:
  - name: main
    podSpecPatch: '{"containers": [{"name": "main", "volumeMounts": [{"name": "tmp-dir-argo", "mountPath": "/scratch"}]}]}'
    container: {image: busybox, command: ["true"]}
