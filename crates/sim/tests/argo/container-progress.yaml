apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  name: container-progress
spec:
  entrypoint: t-16
  templates:
  - containerSet:
      containers:
      - command:
        - run
        image: busybox
        name: first
    name: t13
  - dag:
      tasks:
      - name: s10
        template: t13
    name: t-16
