# One PostgreSQL pod with a published password, no replica and no backup. Not for production.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - postgres.yaml
secretGenerator:
  - name: tiphys-database
    options: {disableNameSuffixHash: true}
    literals:
      - password=trial-only
      - url=postgres://tiphys:trial-only@tiphys-postgres/tiphys
