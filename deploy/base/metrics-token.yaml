# The coordinators put `token` here, with which Prometheus reads /metrics. It opens nothing else.
apiVersion: v1
kind: Secret
metadata:
  name: tiphys-metrics
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tiphys-metrics
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tiphys-metrics]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tiphys-metrics
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tiphys-metrics}
subjects:
  - {kind: ServiceAccount, name: tiphys-coordinator, namespace: tiphys}
