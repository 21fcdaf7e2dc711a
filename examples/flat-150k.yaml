# 150,000 pods in one loop.
#
#   tiphys run --runtime simulated examples/flat-150k.yaml
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: flat-
spec:
  entrypoint: main
  arguments:
    parameters:
      - {name: count, value: "150000"}
  templates:
    - name: main
      steps:
        - - name: item
            template: work
            withSequence: {count: "{{workflow.parameters.count}}"}
            arguments:
              parameters:
                - {name: item, value: "{{item}}"}
    - name: work
      inputs:
        parameters:
          - name: item
      container:
        image: busybox:1.37
        command: [echo, "{{inputs.parameters.item}}"]
