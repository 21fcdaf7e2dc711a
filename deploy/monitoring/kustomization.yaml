apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - alerts.yaml
configMapGenerator:
  - name: tiphys-dashboard
    files:
      - tiphys.json=dashboard.json
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
