# Tiphys with its metrics, alerts and dashboard handed to the Prometheus Operator and Grafana.
# Create the Secret tiphys-database, with the key `url`, in the namespace tiphys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tiphys
resources:
  - ../../crds
  - ../../base
components:
  - ../../components/prometheus-operator
