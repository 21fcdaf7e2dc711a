# Scraping, the alerts, and the dashboard as a ConfigMap for Grafana's sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - ../../monitoring
  - monitor.yaml
