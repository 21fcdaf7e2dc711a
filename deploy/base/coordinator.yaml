apiVersion: apps/v1
kind: Deployment
metadata:
  name: tiphys-coordinator
  labels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090", prometheus.io/scheme: https}
    spec:
      serviceAccountName: tiphys-coordinator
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
            matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
      containers:
        - name: coordinator
          image: tiphys:0.2.0
          command: [/usr/local/bin/tiphys, coordinator]
          envFrom:
            - configMapRef: {name: tiphys-coordinator}
          env:
            - name: TIPHYS_DATABASE_URL
              valueFrom: {secretKeyRef: {name: tiphys-database, key: url}}
            - name: PGSSLROOTCERT
              valueFrom: {secretKeyRef: {name: tiphys-database, key: ca.crt, optional: true}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: TIPHYS_GRPC, value: "0.0.0.0:7070"}
            - {name: TIPHYS_HTTP, value: "0.0.0.0:2746"}
            - {name: TIPHYS_METRICS, value: "0.0.0.0:9090"}
            # Workers must reach the replica that leads, so this cannot be a Service.
            - {name: TIPHYS_ADVERTISE, value: "https://$(POD_IP):7070"}
            - {name: TIPHYS_API_URL, value: "https://tiphys.$(POD_NAMESPACE).svc:2746"}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: http, containerPort: 2746}
            - {name: metrics, containerPort: 9090}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          # A new pod is ready once it reaches the database. It stays in the Service for five minutes of
          # an outage, so that `tiphys why` can say that the database is down.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: HTTPS}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 100
          # Serves on until the Service has dropped it.
          lifecycle:
            preStop: {sleep: {seconds: 3}}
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
  name: tiphys-coordinator
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
---
apiVersion: v1
kind: Service
metadata:
  name: tiphys-coordinator-metrics
  labels: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
spec:
  clusterIP: None
  # A server that is not ready has the most to tell.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics, appProtocol: https}
---
# The REST API and the web page. Every replica serves them.
apiVersion: v1
kind: Service
metadata:
  name: tiphys
spec:
  selector: {app.kubernetes.io/name: tiphys, app.kubernetes.io/component: coordinator}
  ports:
    # A mesh would take the port's name for its protocol.
    - {name: http, port: 2746, targetPort: http, appProtocol: https}
