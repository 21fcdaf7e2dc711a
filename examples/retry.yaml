# Every tenth item fails until `strict` is off. The retry runs only those, and the exit handler again.
#
#   tiphys run examples/retry.yaml --state /tmp/retry
#   tiphys run examples/retry.yaml --state /tmp/retry --retry -p strict=false
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: retry-
spec:
  entrypoint: main
  onExit: notify
  arguments:
    parameters:
      - {name: strict, value: "true"}
  templates:
    - name: main
      steps:
        - - name: check
            template: check
            withSequence: {count: "100"}
            arguments:
              parameters:
                - {name: record, value: "{{item}}"}
    - name: check
      inputs:
        parameters:
          - name: record
      container:
        image: busybox:1.37
        env:
          - {name: RECORD, value: "{{inputs.parameters.record}}"}
          - {name: STRICT, value: "{{workflow.parameters.strict}}"}
        command: [sh, -c]
        args:
          - |
            if [ "$STRICT" = true ] && [ $((RECORD % 10)) = 0 ]; then
              echo "record $RECORD has no checksum" >&2
              exit 3
            fi
    - name: notify
      container:
        image: busybox:1.37
        command: [echo, "{{workflow.name}} ended as {{workflow.status}}"]
