# The database's pod fills this in when it first starts. Applying it again leaves that as it is.
apiVersion: v1
kind: Secret
metadata:
  name: tiphys-database
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tiphys-postgres
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tiphys-postgres
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tiphys-database]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tiphys-postgres
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tiphys-postgres}
subjects:
  - {kind: ServiceAccount, name: tiphys-postgres}
