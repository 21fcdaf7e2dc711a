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
  # Some clusters, such as OpenShift, ask for this of whoever sets blockOwnerDeletion on a pod.
  - apiGroups: [argoproj.io]
    resources: [workflows/finalizers]
    verbs: [update]
  # Parameters.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  # Only for image pull secrets, to ask a registry for the entrypoint of a step that has no command.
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
