# 150,000 pods in three nested loops: 50 regions, of 50 sites, of 60 days.
#
#   tiphys run --runtime simulated examples/nested-150k.yaml
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: nested-
spec:
  entrypoint: main
  arguments:
    parameters:
      - {name: regions, value: "50"}
      - {name: sites, value: "50"}
      - {name: days, value: "60"}
  templates:
    - name: main
      steps:
        - - name: region
            template: region
            withSequence: {count: "{{workflow.parameters.regions}}"}
            arguments:
              parameters:
                - {name: path, value: "{{item}}"}
    - name: region
      inputs:
        parameters:
          - name: path
      steps:
        - - name: site
            template: site
            withSequence: {count: "{{workflow.parameters.sites}}"}
            arguments:
              parameters:
                - {name: path, value: "{{inputs.parameters.path}}/{{item}}"}
    - name: site
      inputs:
        parameters:
          - name: path
      steps:
        - - name: day
            template: work
            withSequence: {count: "{{workflow.parameters.days}}"}
            arguments:
              parameters:
                - {name: path, value: "{{inputs.parameters.path}}/{{item}}"}
    - name: work
      inputs:
        parameters:
          - name: path
      container:
        image: busybox:1.37
        command: [echo, "{{inputs.parameters.path}}"]
