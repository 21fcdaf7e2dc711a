# One PostgreSQL pod with no replica and no backup. Not for production.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - secret.yaml
  - postgres.yaml
patches:
  # The servers start only once the Secret has been filled in, and so never with an older `url`.
  - target: {kind: Deployment, name: tiphys-(coordinator|worker)}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/env/1/name, value: PGSSLROOTCERT}
      - {op: remove, path: /spec/template/spec/containers/0/env/1/valueFrom/secretKeyRef/optional}
