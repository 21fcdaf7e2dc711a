# why: Should succeed: Argo's lint passes a field in another case of letters, and its controller runs the workflow.
# expect: {"phase": "Succeeded", "nodes": {"use": "Succeeded"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: field-in-other-case}
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - {name: make, template: make}
    - - name: use
        template: use
        arguments:
          artifacts: [{name: in, from: "{{steps.make.outputs.artifacts.out}}", subpath: a}]
  - name: make
    container: {image: busybox, command: [sh, -c, "mkdir /tmp/d; echo a > /tmp/d/a"]}
    outputs: {artifacts: [{name: out, path: /tmp/d, archive: {none: {}}}]}
  - name: use
    inputs: {artifacts: [{name: in, path: /tmp/in}]}
    container: {image: busybox, command: [test, -f, /tmp/in]}
