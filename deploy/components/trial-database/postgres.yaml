apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tiphys-postgres
spec:
  serviceName: tiphys-postgres
  selector:
    matchLabels: {app.kubernetes.io/name: tiphys-postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tiphys-postgres}
    spec:
      automountServiceAccountToken: false
      securityContext:
        # The image's user `postgres`.
        runAsUser: 70
        runAsGroup: 70
        fsGroup: 70
        # Opening the files to the group at each mount would make PostgreSQL refuse them.
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17-alpine
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - {name: POSTGRES_USER, value: tiphys}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: tiphys-database, key: password}}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, --host=127.0.0.1, --username=tiphys]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tiphys-postgres
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: tiphys-postgres}
  ports:
    - {name: postgres, port: 5432}
---
# Whoever can write to the database can have the workers create pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tiphys-postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tiphys-postgres}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tiphys}
      ports:
        - port: postgres
