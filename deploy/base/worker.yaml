apiVersion: apps/v1
kind: Deployment
metadata:
  name: tiphys-worker
  labels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090", prometheus.io/scheme: https}
    spec:
      serviceAccountName: tiphys-worker
      # A Service's variables would begin with TIPHYS_ too.
      enableServiceLinks: false
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
      containers:
        - name: worker
          image: tiphys:0.2.0
          command: [/usr/local/bin/tiphys, worker]
          envFrom:
            - configMapRef: {name: tiphys-worker}
          env:
            - name: TIPHYS_DATABASE_URL
              valueFrom: {secretKeyRef: {name: tiphys-database, key: url}}
            - name: PGSSLROOTCERT
              valueFrom: {secretKeyRef: {name: tiphys-database, key: ca.crt, optional: true}}
            - {name: TIPHYS_METRICS, value: "0.0.0.0:9090"}
          ports:
            - {name: metrics, containerPort: 9090}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: HTTPS}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tiphys-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
---
apiVersion: v1
kind: Service
metadata:
  name: tiphys-worker-metrics
  labels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
spec:
  clusterIP: None
  # A server that is not ready has the most to tell.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: worker}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics, appProtocol: https}
