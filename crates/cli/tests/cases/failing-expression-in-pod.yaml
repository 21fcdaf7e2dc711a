# why: Should succeed, with the tag left as written: in a pod's template Argo keeps an expression that it cannot evaluate.
# expect: {"phase": "Succeeded", "outputs": {"failing-expression-in-pod.out": "{{=jsonpath(inputs.parameters.settings, '$.absent.path')}}"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: failing-expression-in-pod}
spec:
  entrypoint: main
  arguments: {parameters: [{name: settings, value: '{"a": 1}'}]}
  templates:
  - name: main
    inputs: {parameters: [{name: settings}]}
    container:
      image: busybox
      command: [sh, -c, 'printf %s "$0" > /tmp/out', "{{=jsonpath(inputs.parameters.settings, '$.absent.path')}}"]
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out}}]}
