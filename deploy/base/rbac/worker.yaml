apiVersion: v1
kind: ServiceAccount
metadata:
  name: tiphys-worker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tiphys-worker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # To keep the log of a step that was killed before it could archive it.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Some clusters, such as OpenShift, ask for this of whoever sets blockOwnerDeletion on a pod.
  - apiGroups: [argoproj.io]
    resources: [workflows/finalizers]
    verbs: [update]
  # Parameters, and memoization caches, which are in each workflow's own namespace.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch]
  # Image pull secrets, to ask a registry for the entrypoint of a step that has no command, and the keys with
  # which such a log is stored in the workflow's repository.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tiphys-worker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tiphys-worker}
subjects:
  - {kind: ServiceAccount, name: tiphys-worker, namespace: tiphys}
