# The coordinators put `ca.crt` here: the public certificate with which clients and Prometheus verify Tiphys.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tiphys-authority
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tiphys-authority
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [tiphys-authority]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tiphys-authority
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tiphys-authority}
subjects:
  - {kind: ServiceAccount, name: tiphys-coordinator, namespace: tiphys}
