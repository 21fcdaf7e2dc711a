# Tiphys on a cluster that has Argo, whose CRDs it leaves as they are.
# Create the Secret tiphys-database, with the key `url`, in the namespace tiphys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiphys
resources:
  - ../../base
components:
  - ../../components/beside-argo
