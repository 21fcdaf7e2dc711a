apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: skipped-loop-takes-output-default
spec:
  arguments:
    parameters:
    - name: i4
      value: beta
    - name: i5
      value: "[0.000001234]"
  entrypoint: t17
  templates:
  - container:
      command:
      - run
      image: busybox
    name: t9
  - container:
      command:
      - run
      image: busybox
    name: t14
  - inputs:
      parameters:
      - name: i4
      - name: i5
    name: t17
    outputs:
      parameters:
      - name: o15
        valueFrom:
          default: (a:b, c)
          parameter: "{{steps.s10.outputs.parameters}}"
    steps:
    - - name: s6
        template: t9
      - name: s10
        template: t14
        when: 0 == 1.0 || "{{inputs.parameters.i4}}" =~ '^[ax]'
        withItems:
        - $(HOME) $$ %d
