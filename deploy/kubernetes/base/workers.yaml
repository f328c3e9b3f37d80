# Each worker takes its task number from its pod's ordinal, so the pod worker-1 is /job:worker/task:1.
apiVersion: v1
kind: Service
metadata: {name: worker}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: eagerly-worker}
  ports:
    - {name: grpc, port: 2222}
    - {name: http, port: 9222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: worker}
spec:
  serviceName: worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: eagerly-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: eagerly-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: eagerly
          args:
            - worker
            - --advertise=$(POD_NAME).worker
            - --memory-limit=2GiB
            - --listen=0.0.0.0:2222
            - --http=0.0.0.0:9222
            - --token-file=/run/secrets/token/token
            - --tls-cert=/run/secrets/tls/tls.crt
            - --tls-key=/run/secrets/tls/tls.key
            - --tls-ca=/run/secrets/tls/ca.crt
            - --no-tls-client-auth
          env:
            - {name: EAGERLY_COORDINATOR, value: "coordinator-0.coordinator:7411"}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: grpc, containerPort: 2222}
            - {name: http, containerPort: 9222}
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
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/token, readOnly: true}
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
      volumes:
        - {name: token, secret: {secretName: eagerly-token}}
        - {name: tls, secret: {secretName: eagerly-tls}}
