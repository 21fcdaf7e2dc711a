# Scales the workers by their CPU. It needs metrics-server.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - autoscaler.yaml
patches:
  # Or each apply would undo the autoscaler's work.
  - target: {kind: Deployment, name: tiphys-worker}
    patch: |
      - {op: remove, path: /spec/replicas}
