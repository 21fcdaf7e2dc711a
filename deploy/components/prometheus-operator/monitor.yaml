apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tiphys
spec:
  # The job is `tiphys` for both kinds of server.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: tiphys}
  endpoints:
    - port: metrics
      scheme: https
      tlsConfig:
        serverName: tiphys
        ca: {configMap: {name: tiphys-authority, key: ca.crt}}
      authorization:
        credentials: {name: tiphys-metrics, key: token}
      interval: 30s
      # Some series have a `namespace` of their own: the workflow's.
      honorLabels: true
