# Tiphys in the namespace tiphys, for the workflows of the namespace tiphys-workflows.
# Create the Secret tiphys-database, with the key `url`, in the namespace tiphys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../external-database
components:
  - ../../components/single-namespace
