# report: https://github.com/argoproj/argo-workflows/issues/14031
# why: An exit hook whose expression cannot be evaluated must end the workflow with an error instead of hanging silently.
# expect: {"phase": "Error", "nodes": {"guarded": "Succeeded"}, "absent": ["guarded.onExit"], "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: stuck-on-bad-hook-expression-
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - name: guarded
        template: pass
        hooks:
          exit:
            expression: steps.guarded.status == undefinedName
            template: pass
  - name: pass
    container:
      image: busybox
      command: [sh, -c]
      args: ["echo ok"]
