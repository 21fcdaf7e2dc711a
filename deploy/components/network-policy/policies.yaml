# Only ingress is limited: where the API server, the database, registries and buckets are differs by cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tiphys-metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tiphys}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: metrics
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tiphys-coordinator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
      ports:
        - port: grpc
    # Users, and workflows' pods in any namespace. The API asks each for a token.
    - ports:
        - port: http
