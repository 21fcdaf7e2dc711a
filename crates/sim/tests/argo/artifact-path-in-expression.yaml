apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: artifact-path-in-expression
spec:
  entrypoint: t-32
  templates:
  - name: t10
    outputs:
      artifacts:
      - name: out
        path: "/out/{{= workflow.parameters.g3 == 'a' ? 'same' : \"other\" }}"
    script:
      args:
      - "{{outputs.artifacts.out.path}}"
      - "{{= sprig.regexReplaceAll('[^a-z]+', outputs.artifacts.out.path, '.') }}"
      command:
      - run
      image: busybox
  - dag:
      tasks:
      - name: s6
        template: t10
        withItems:
        - a: 9007199254740993
          m:
            k: v
            z: "true"
          "n": 2
          w: x1
    name: t17
  - name: t-32
    steps:
    - - name: s5
        template: t17
