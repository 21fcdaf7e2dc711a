# why: Should print the parameters as written: z before a, and z with its description and enum.
# expect: {"phase": "Succeeded", "outputs": {"workflow-parameters-json.out": "[{\"name\":\"z\",\"value\":\"1\",\"enum\":[\"1\",\"2\"],\"description\":\"the last letter\"},{\"name\":\"a\",\"value\":\"2\"}]"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: workflow-parameters-json}
spec:
  entrypoint: main
  arguments:
    parameters:
    - {name: z, value: "1", description: the last letter, enum: ["1", "2"]}
    - {name: a, value: "2"}
  templates:
  - name: main
    container:
      image: busybox
      command: [sh, -c, 'printf %s "$0" > /tmp/out', "{{workflow.parameters.json}}"]
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out}}]}
