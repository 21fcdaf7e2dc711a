# why: Should succeed and print "example.com true": Argo has all of sprig but env and expandenv.
# expect: {"phase": "Succeeded", "outputs": {"sprig-missing.out": "example.com true"}, "within": 20}
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: sprig-missing}
spec:
  entrypoint: main
  templates:
  - name: main
    container:
      image: busybox
      command: [sh, -c, 'printf %s "$0" > /tmp/out', "{{=sprig.urlParse('https://example.com/a').host}} {{=sprig.semverCompare('>=1.2', '1.3.0')}}"]
    outputs: {parameters: [{name: out, valueFrom: {path: /tmp/out}}]}
