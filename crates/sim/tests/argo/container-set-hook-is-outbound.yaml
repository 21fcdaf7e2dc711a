apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: container-set-hook-is-outbound
spec:
  entrypoint: t31
  templates:
  - container:
      command:
      - run
      image: busybox
    name: t-14
  - name: t23
    steps:
    - - name: s7
        template: t-14
  - container:
      command:
      - run
      image: busybox
    name: t-28
  - containerSet:
      containers:
      - command:
        - run
        image: busybox
        name: first
      - command:
        - run
        dependencies:
        - first
        image: busybox
        name: main
    name: t29
  - dag:
      tasks:
      - name: s-5
        template: t23
      - depends: (s-5 || s-5.Omitted)
        hooks:
          exit:
            template: t-28
        name: s24
        template: t29
    name: t31
