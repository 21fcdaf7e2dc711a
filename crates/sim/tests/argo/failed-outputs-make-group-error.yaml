apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: failed-outputs-make-group-error
spec:
  entrypoint: t27
  templates:
  - container:
      command:
      - run
      image: busybox
    name: t10
  - dag:
      tasks:
      - name: s8
        template: t10
    name: t12
    outputs:
      parameters:
      - name: o11
        valueFrom:
          parameter: "1"
  - name: t27
    steps:
    - - name: s5
        template: t12
