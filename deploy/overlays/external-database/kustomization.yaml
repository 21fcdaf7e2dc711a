# Tiphys with a PostgreSQL of your own.
# Create the Secret tiphys-database, with the key `url`, in the namespace tiphys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiphys
resources:
  - ../../crds
  - ../../base
