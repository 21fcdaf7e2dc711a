# A template's outputs see its daemon Running.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: output-reads-daemon-status}
spec:
  entrypoint: main
  templates:
  - name: main
    steps: [[{name: server, template: server}]]
    outputs: {parameters: [{name: o, valueFrom: {parameter: "{{steps.server.status}}"}}]}
  - name: server
    daemon: true
    metadata: {annotations: {loadtest.tiphys.io/running: hold}}
    container: {image: busybox, command: [run]}
