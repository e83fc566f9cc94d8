apiVersion: apps/v1
kind: Deployment
metadata:
  name: rnnserve
spec:
  # No `replicas`: the autoscaler owns it, and each apply would reset it.
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: rnnserve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rnnserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      enableServiceLinks: false # the Service would set RNNSERVE_PORT=tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # above shutdown_delay_s + shutdown_timeout_s + 2
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: rnnserve
      containers:
        - name: rnnserve
          image: rnnserve:0.2.0
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          env:
            - name: RNNSERVE_GRPC_PORT
              value: "8001"
            - name: RNNSERVE_THREADS # as many as the CPU request; the image starts a worker for each
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: rnnserve
                  key: valkey-password
            - name: RNNSERVE_STREAM_STORE
              value: valkey://:$(VALKEY_PASSWORD)@rnnserve-valkey:6379
            - name: RNNSERVE_SHUTDOWN_DELAY_S # for every node and ingress to drop the endpoint
              value: "10"
            - name: RNNSERVE_LOG_FORMAT
              value: json
            - name: RNNSERVE_API_KEY_FILE # an empty file stops start-up, where an empty variable means no key
              value: /secret/api-key
          resources:
            requests:
              cpu: "2"
              memory: 3Gi
            limits: # none on CPU, where throttling would stall every request in a batch
              memory: 3Gi # twice max_held_bytes, and the rest for each worker and its models
          startupProbe: # the port opens once the models are loaded
            httpGet:
              path: /health/live
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet:
              path: /health/ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            - name: secret
              mountPath: /secret
              readOnly: true
      volumes:
        - name: tmp
          emptyDir:
            sizeLimit: 1Gi
        - name: secret
          secret:
            secretName: rnnserve
            items:
              - key: api-key
                path: api-key
