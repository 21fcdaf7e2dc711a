# An inline template gets its caller's names and list of inputs, and shows only the inputs that it declares.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: inline-reads-its-caller}
spec:
  entrypoint: main
  templates:
  - name: main
    steps:
    - - {name: outer, template: caller, arguments: {parameters: [{name: far, value: "<a>"}]}}
  - name: caller
    inputs: {parameters: [{name: far}]}
    steps:
    - - name: inner
        inline:
          container:
            image: busybox
            command: [run]
            args: ["{{node.name}}", "{{steps.name}}", "{{inputs.parameters}}", "{{inputs.parameters.far}}"]
