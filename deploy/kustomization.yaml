# kubectl apply --server-side -k deploy
#
# Tiphys for all namespaces, with a PostgreSQL for trying it out. docs/install.md describes the overlays.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiphys
resources:
  - crds
  - base
components:
  - components/trial-database
