apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  labels:
    team: x1
  name: artifact-keeps-global-name
spec:
  arguments:
    parameters:
    - name: g1
      value: v2
    - name: g3
      value: "{\"w\": \"v2\", \"n\": 1, \"m\": {\"z\": \"plain\", \"k\": \"v\"}, \"a\": \"one\\ntwo (x)\"}"
    - name: i4
      value: x1
  entrypoint: t23
  templates:
  - container:
      command:
      - run
      image: busybox
    name: t10
  - name: t-11
    outputs:
      artifacts:
      - globalName: a6
        name: out
        path: "1"
    script:
      command:
      - run
      image: busybox
  - inputs:
      parameters:
      - name: i13
        value: "{{workflow.parameters.g3}}"
      - name: i14
    name: t-16
    outputs:
      parameters:
      - name: o15
        valueFrom:
          path: /out/o15
    script:
      command:
      - run
      image: busybox
      source: |
        print {{= fromJSON(workflow.parameters.g3).a }}
        print {{inputs.parameters.i13}}
    synchronization:
      mutexes:
      - name: "seed-157-{{= workflow.parameters.g1 == 'a' ? 'same' : \"other\" }}"
  - inputs:
      parameters:
      - name: i4
    name: t23
    outputs:
      artifacts:
      - fromExpression: "'{{= len(inputs.parameters.i4) % 3 }}' == 'a' ? steps.s5.outputs.artifacts.out : steps.s5.outputs.artifacts.out"
        name: out
      parameters:
      - name: o21
        valueFrom:
          expression: toJson(fromJSON(steps.s12.outputs.parameters.o15))
      - name: o22
        valueFrom:
          parameter: "{{steps.s-17.outputs.parameters.o19}}"
    steps:
    - - hooks:
          exit:
            arguments:
              parameters:
              - name: i-8
                value: "1e3"
              - name: i9
                value: ""
            template: t10
        name: s5
        template: t-11
      - arguments:
          parameters:
          - name: i13
            value: " padded "
          - name: i14
            value: "{{workflow.parameters.g3}}"
        name: s12
        template: t-16
    - - name: s-17
        templateRef:
          name: seed-157
          template: t20
---
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: seed-157
spec:
  templates:
  - metadata:
      annotations:
        gives/o19: "2"
        gives/result: "{{workflow.labels.team}}"
    name: t20
    outputs:
      parameters:
      - name: o18
        valueFrom:
          default: "{{workflow.parameters.g1}}"
          path: /out/o18
      - name: o19
        valueFrom:
          path: /out/o19
    script:
      command:
      - run
      env:
      - name: TEXT
        value: "{{= fromJSON(workflow.parameters.g3)?.missing ?? workflow.labels.team }}"
      image: busybox
      source: |
        print {{workflow.parameters.g1}}
        print {{= {k: node.name, 'a b': [node.name, 1.50] } }}|{{= jsonpath(workflow.parameters.g3, '$.a') }}
