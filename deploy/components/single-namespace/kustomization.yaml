# Manages the workflows of Tiphys' own namespace only. Outside it, Tiphys may only read cluster templates.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: tiphys-(coordinator|worker)}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: TIPHYS_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - target: {kind: ClusterRole, name: tiphys-(coordinator|worker)}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: Role}
  - target: {kind: ClusterRoleBinding, name: tiphys-(coordinator|worker)}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: RoleBinding}
      - {op: replace, path: /roleRef/kind, value: Role}
  - target: {kind: ClusterRole, name: tiphys-cluster-scoped}
    patch: |
      - {op: test, path: /rules/1/resources/0, value: namespaces}
      - {op: remove, path: /rules/1}
  # Workflows' pods run here too, and few images are fit for `restricted`.
  - target: {kind: Namespace}
    patch: |
      - {op: replace, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: baseline}
      - {op: remove, path: /metadata/labels/pod-security.kubernetes.io~1warn}
