# A DAG that passes on a part of a global artifact leaves the global one as it is.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: dag-passes-on-global-artifact}
spec:
  entrypoint: main
  templates:
  - name: main
    dag: {tasks: [{name: make, template: make}]}
    outputs: {artifacts: [{name: out, from: "{{tasks.make.outputs.artifacts.out}}", subPath: part}]}
  - name: make
    container: {image: busybox, command: [run]}
    outputs: {artifacts: [{name: out, path: /out, globalName: whole, s3: {key: keys/whole}}]}
