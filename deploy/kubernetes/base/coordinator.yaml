apiVersion: v1
kind: Service
metadata: {name: coordinator}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: eagerly-coordinator}
  ports:
    - {name: grpc, port: 7411}
    - {name: http, port: 9411}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: coordinator}
spec:
  serviceName: coordinator
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: eagerly-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: eagerly-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: coordinator
          image: eagerly
          args:
            - coordinator
            - --state=/mnt/state/state.db
            - --listen=0.0.0.0:7411
            - --http=0.0.0.0:9411
            - --token-file=/run/secrets/token/token
            - --tls-cert=/run/secrets/tls/tls.crt
            - --tls-key=/run/secrets/tls/tls.key
            - --tls-ca=/run/secrets/tls/ca.crt
            - --no-tls-client-auth
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: http, containerPort: 9411}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/token, readOnly: true}
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
            - {name: state, mountPath: /mnt/state}
      volumes:
        - {name: token, secret: {secretName: eagerly-token}}
        - {name: tls, secret: {secretName: eagerly-tls}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
