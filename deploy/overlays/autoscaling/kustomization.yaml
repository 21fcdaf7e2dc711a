# Tiphys with as many workers as its load asks for.
# Create the Secret tiphys-database, with the key `url`, in the namespace tiphys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiphys
resources:
  - ../../crds
  - ../../base
components:
  - ../../components/autoscaling
