apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: skipped-tasks-gather-nothing
spec:
  entrypoint: t18
  templates:
  - container:
      command:
      - run
      image: busybox
    name: t9
    outputs:
      parameters:
      - name: o8
        valueFrom:
          path: /out/o8
  - container:
      command:
      - run
      image: busybox
    inputs:
      parameters:
      - name: i11
    name: t17
  - dag:
      tasks:
      - name: s6
        template: t9
        when: "{{item.n}} == a"
        withParam: "[{\"w\": \"v2\", \"n\": 1, \"m\": {\"z\": [], \"k\": \"v\"}, \"a\": \"plain\"}, {\"w\": \"v2\", \"n\": 2, \"m\": {\"z\": [], \"k\": \"v\"}, \"a\": \"<a> & b\"}]"
      - arguments:
          parameters:
          - name: i11
            value: "{{= tasks.s6.outputs.parameters ?? 'none' }}"
        depends: s6
        name: s10
        template: t17
    name: t18
