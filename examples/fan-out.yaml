# One step for each of 2,000 items, then one that reports. The fan-out is cut into shards, which the
# workers share.
#
#   tiphys run examples/fan-out.yaml
#   tiphys run examples/fan-out.yaml -p count=10000
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: fan-out-
spec:
  entrypoint: main
  arguments:
    parameters:
      - {name: count, value: "2000"}
  templates:
    - name: main
      steps:
        - - name: work
            template: say
            withSequence: {count: "{{workflow.parameters.count}}"}
            arguments:
              parameters:
                - {name: text, value: "item {{item}}"}
        - - name: report
            template: say
            arguments:
              parameters:
                - {name: text, value: "all {{workflow.parameters.count}} items are done"}
    - name: say
      inputs:
        parameters:
          - name: text
      container:
        image: busybox:1.37
        command: [echo, "{{inputs.parameters.text}}"]
