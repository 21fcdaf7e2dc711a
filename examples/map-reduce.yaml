# A DAG in which one task decides the items of the next, and the last gathers their results.
#
#   tiphys run examples/map-reduce.yaml -p up-to=10
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: map-reduce-
spec:
  entrypoint: main
  arguments:
    parameters:
      - {name: up-to, value: "5"}
  templates:
    - name: main
      dag:
        tasks:
          - name: list
            template: list
          - name: square
            depends: list
            template: square
            withParam: "{{tasks.list.outputs.result}}"
            arguments:
              parameters:
                - {name: number, value: "{{item}}"}
          - name: sum
            depends: square
            template: sum
            arguments:
              parameters:
                - {name: squares, value: "{{tasks.square.outputs.result}}"}
    - name: list
      script:
        image: busybox:1.37
        command: [sh]
        source: echo "[$(seq -s , {{workflow.parameters.up-to}})]"
    - name: square
      inputs:
        parameters:
          - name: number
      script:
        image: busybox:1.37
        command: [sh]
        source: echo $(({{inputs.parameters.number}} * {{inputs.parameters.number}}))
    - name: sum
      inputs:
        parameters:
          - name: squares
      outputs:
        parameters:
          - name: sum
            globalName: sum
            valueFrom: {path: /tmp/sum}
      script:
        image: busybox:1.37
        command: [sh]
        source: echo $(($(echo '{{inputs.parameters.squares}}' | tr -d '[]"' | tr , +))) > /tmp/sum
