# The servers alone. They need the CRDs, and a Secret tiphys-database with the key `url`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiphys
labels:
  - pairs: {app.kubernetes.io/part-of: tiphys}
resources:
  - namespace.yaml
  - rbac/coordinator.yaml
  - rbac/users.yaml
  - rbac/worker.yaml
  - authority.yaml
  - metrics-token.yaml
  - coordinator.yaml
  - worker.yaml
# Every flag reads TIPHYS_<FLAG>. Merge yours into these, and the pods roll when they change.
configMapGenerator:
  - name: tiphys-coordinator
    literals:
      - TIPHYS_AUTHORITY_CONFIG_MAP=tiphys-authority
      - TIPHYS_CONFIGMAP=workflow-controller-configmap
      - TIPHYS_EXECUTOR_IMAGE=tiphys-executor:0.2.0
      - TIPHYS_LOG_FORMAT=json
      - TIPHYS_METRICS_SECRET=tiphys-metrics
  - name: tiphys-worker
    literals:
      - TIPHYS_LOG_FORMAT=json
