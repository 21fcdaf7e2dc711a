apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: result-of-step-with-tagged-name
spec:
  entrypoint: t22
  templates:
  - container:
      command:
      - run
      image: busybox
    name: t8
    outputs:
      parameters:
      - name: o7
        valueFrom:
          path: /out/o7
  - dag:
      tasks:
      - name: s6
        template: t8
    inputs:
      parameters:
      - name: i-5
    name: t-10
    outputs:
      parameters:
      - name: o9
        valueFrom:
          expression: toJson([inputs.parameters['i-5'], tasks.s6.outputs.parameters.o7])
  - container:
      command:
      - run
      image: busybox
    metadata:
      annotations:
        gives/o-19: x1
    name: t20
  - inputs:
      parameters:
      - default: "1"
        name: i2
      - default: "1"
        name: i3
    name: t22
    steps:
    - - arguments:
          parameters:
          - name: i-5
            value: "1"
        name: s4
        template: t-10
    - - arguments:
          parameters:
          - name: i-17
            value: 12345678901234567890|{{steps.s4.outputs.parameters.o9}}
        name: s-16-{{inputs.parameters.i3}}
        template: t20
        withItems:
        - "1"
