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
      serviceAccountName: tiphys-postgres
      # Only the init container gets a token.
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
      initContainers:
        - name: secret
          image: tiphys:0.2.0
          command: [/usr/local/bin/tiphys, trial-database, --secret=tiphys-database, --host=tiphys-postgres]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      containers:
        - name: postgres
          image: postgres:17-alpine
          # The image's own script sets a password only in a new database, and lets loopback in without one,
          # which is where a mesh's proxy may connect from.
          command:
            - sh
            - -euc
            - |
              umask 077
              alone() { postgres --single -D "$1" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null; }
              if [ ! -s "$PGDATA/PG_VERSION" ]; then
                rm -rf "$PGDATA.new"
                initdb --pgdata="$PGDATA.new" --username=tiphys --encoding=UTF8 --auth=reject
                echo "CREATE DATABASE tiphys" | alone "$PGDATA.new"
                mv "$PGDATA.new" "$PGDATA"
              fi
              # Left by a crash. Its process id was another container's, and may be in use in this one.
              rm -f "$PGDATA/postmaster.pid"
              echo "ALTER ROLE tiphys PASSWORD '$PASSWORD'" | alone "$PGDATA"
              echo "$CERTIFICATE" >/tmp/tls.crt
              echo "$KEY" >/tmp/tls.key
              printf '%s\n' 'local all all trust' 'hostssl all all all scram-sha-256' >/tmp/hba.conf
              exec postgres -h '*' -k /var/run/postgresql -c hba_file=/tmp/hba.conf \
                -c ssl=on -c ssl_cert_file=/tmp/tls.crt -c ssl_key_file=/tmp/tls.key
          # Variables are read after the init container has ended. A volume would have been filled before.
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: tiphys-database, key: password}}
            - name: CERTIFICATE
              valueFrom: {secretKeyRef: {name: tiphys-database, key: tls.crt}}
            - name: KEY
              valueFrom: {secretKeyRef: {name: tiphys-database, key: tls.key}}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, --host=/var/run/postgresql, --username=tiphys]}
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
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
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
