# why: Should succeed: with mirrorVolumeMounts an init container sees the script at /argo/staging/script.
# expect: {"phase": "Succeeded", "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: init-container-reads-script}
spec:
  entrypoint: main
  templates:
  - name: main
    initContainers: [{name: look, image: busybox, command: [sh, -c, "test -f /argo/staging/script"], mirrorVolumeMounts: true}]
    script: {image: busybox, command: [sh], source: "true"}
