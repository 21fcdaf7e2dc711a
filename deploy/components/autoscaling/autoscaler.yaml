apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tiphys-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tiphys-worker}
  minReplicas: 2
  # Each worker may add its --qps to the API server's load.
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    # Each change moves slots, whose new owners list their pods and load their shards.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
