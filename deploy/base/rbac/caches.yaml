# Memoization caches are ConfigMaps in the coordinator's --controller-namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tiphys-caches
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tiphys-caches
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tiphys-caches}
subjects:
  - {kind: ServiceAccount, name: tiphys-worker, namespace: tiphys}
