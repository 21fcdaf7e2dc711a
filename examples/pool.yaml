# 20,000 short items in a pool of four pods. One annotation does it, and Argo would ignore that.
#
#   tiphys run examples/pool.yaml
#   tiphys run examples/pool.yaml -p count=150000
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: pool-
spec:
  entrypoint: main
  arguments:
    parameters:
      - {name: count, value: "20000"}
  templates:
    - name: main
      steps:
        - - name: work
            template: say
            withSequence: {count: "{{workflow.parameters.count}}"}
            arguments:
              parameters:
                - {name: text, value: "item {{item}}"}
    - name: say
      metadata:
        annotations:
          tiphys.io/pool: "4"
      inputs:
        parameters:
          - name: text
      container:
        image: busybox:1.37
        command: [echo, "{{inputs.parameters.text}}"]
