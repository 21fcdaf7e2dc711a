apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: memoized-attempt
spec:
  arguments:
    parameters:
    - name: g1
      valueFrom:
        configMapKeyRef:
          key: k2
          name: seed-729
    - name: g-3
      value: "2"
  entrypoint: t23
  templates:
  - container:
      args:
      - "{{= inputs.parameters.i17 }}"
      - "007"
      command:
      - run
      image: busybox
    memoize:
      cache:
        configMap:
          name: seed-729-cache-19
      key: ka
      maxAge: 1h
    metadata:
      annotations:
        exits: "{{= retries == '0' ? 1 : 0 }}"
    name: t20
    outputs:
      parameters:
      - name: o19
        valueFrom:
          default: "{{= sprig.min(sprig.int(retries), 1) }}"
          path: /out/o19
    retryStrategy:
      limit: "1"
  - name: t21
    steps:
    - - arguments:
          parameters:
          - name: i18
            value: "{\"w\": \"beta\", \"n\": 1, \"m\": {\"z\": \"plain\", \"k\": \"v\"}, \"a\": 3.10}"
        name: s-16
        template: t20
  - inputs:
      parameters:
      - default: "{{workflow.parameters.g-3}}"
        name: i4
    name: t23
    parallelism: 1
    steps:
    - - arguments:
          parameters:
          - name: i6
            value: "{{= (asInt(workflow.parameters['g-3']) + 1) % 3 }}"
        name: s5
        templateRef:
          name: seed-729
          template: t14
        withItems:
        - beta
        - "{{inputs.parameters.i4}}"
    - - name: s-15
        template: t21
---
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: seed-729
spec:
  templates:
  - container:
      command:
      - run
      env:
      - name: TEXT
        value: "{{= fromJSON(workflow.parameters.g1).w }}"
      image: busybox
    inputs:
      parameters:
      - default: "{{workflow.parameters.g-3}}"
        name: i8
      - name: i-9
    metadata:
      annotations:
        gives/o-10: "{{= fromJSON(workflow.parameters.g1).w }}"
        gives/o11: "[{\"w\": \"a\", \"n\": 2, \"m\": {\"z\": \"<a> & b\", \"k\": \"v\"}, \"a\": \"one\\ntwo (x)\"}]"
        gives/result: "{{workflow.parameters.g1}}"
    name: t-12
    outputs:
      artifacts:
      - name: out
        path: /out/{{workflow.parameters.g-3}}
        s3:
          key: keys/{{= (asInt(workflow.parameters['g-3']) + 1) % 3 }}
      parameters:
      - name: o-10
        valueFrom:
          path: /out/o-10
      - name: o11
        valueFrom:
          path: /out/o11
    podSpecPatch: |
      containers:
      - name: main
        env:
        - name: PATCHED
          value: x{{= sprig.min(sprig.int(workflow.parameters['g-3']), 1) }}
  - inputs:
      parameters:
      - name: i6
    name: t14
    outputs:
      parameters:
      - name: o13
        valueFrom:
          default: v2
          parameter: "{{steps.s-7.outputs.parameters.o-10}}"
    steps:
    - - arguments:
          parameters:
          - name: i8
            value: "{{inputs.parameters}}"
          - name: i-9
            value: "{{workflow.parameters.g-3}}"
        name: s-7
        template: t-12
        when: "'{{inputs.parameters.i6}}' != 'beta'"
---
apiVersion: v1
data:
  k2: "{\"w\": \"v2\", \"n\": 0, \"m\": {\"z\": 1.0, \"k\": \"v\"}, \"a\": \"one\\ntwo (x)\"}"
kind: ConfigMap
metadata:
  labels:
    workflows.argoproj.io/configmap-type: Parameter
  name: seed-729
