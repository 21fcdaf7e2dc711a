# Split, map and reduce over 150,000 items. The first and the last step really run. The map is simulated,
# with the result that its annotation gives.
#
#   tiphys run --runtime mixed examples/sum-150k.yaml
#   tiphys run examples/sum-150k.yaml -p count=2000      # all of it as processes
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: sum-
spec:
  entrypoint: main
  arguments:
    parameters:
      - {name: count, value: "150000"}
  templates:
    - name: main
      steps:
        - - {name: split, template: split}
        - - name: double
            template: double
            withParam: "{{steps.split.outputs.result}}"
            arguments:
              parameters:
                - {name: number, value: "{{item}}"}
        - - name: sum
            template: sum
            arguments:
              parameters:
                - {name: numbers, value: "{{steps.double.outputs.result}}"}
    - name: split
      script:
        image: busybox:1.37
        command: [sh]
        source: echo "[$(seq -s , {{workflow.parameters.count}})]"
    - name: double
      inputs:
        parameters:
          - name: number
      metadata:
        annotations:
          tiphys.io/simulated-result: "{{=asInt(inputs.parameters.number) * 2}}"
      container:
        image: busybox:1.37
        command: [expr, "{{inputs.parameters.number}}", "*", "2"]
    - name: sum
      inputs:
        parameters:
          - name: numbers
      outputs:
        parameters:
          - name: sum
            globalName: sum
            valueFrom: {path: /tmp/sum}
      script:
        image: busybox:1.37
        command: [sh]
        source: |
          total=0
          for number in $(echo '{{inputs.parameters.numbers}}' | tr '[],' '   '); do total=$((total + number)); done
          echo $total | tee /tmp/sum
