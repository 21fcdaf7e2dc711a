apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: hook-of-killed-daemon
spec:
  entrypoint: t-18
  templates:
  - container:
      command:
      - run
      image: busybox
    name: t8
  - container:
      command:
      - run
      image: busybox
    daemon: true
    metadata:
      annotations:
        loadtest.tiphys.io/running: hold
    name: t9
  - container:
      command:
      - run
      image: busybox
    name: t15
  - name: t-16
    steps:
    - - name: s12
        template: t15
  - name: t-18
    steps:
    - - hooks:
          exit:
            template: t8
        name: s-6
        template: t9
    - - name: s10
        template: t-16
