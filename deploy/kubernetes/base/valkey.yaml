# The stream store that the replicas share. It saves nothing, so open streams end when it restarts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rnnserve-valkey
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would each hold some of the streams
  selector:
    matchLabels:
      app.kubernetes.io/name: rnnserve-valkey
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rnnserve-valkey
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: valkey/valkey:8.1-alpine
          args: [valkey-server, --save, "", --maxmemory, 768mb, --maxmemory-policy, noeviction]
          ports:
            - name: valkey
              containerPort: 6379
          resources:
            requests:
              cpu: 250m
              memory: 1Gi
            limits:
              memory: 1Gi
          readinessProbe:
            tcpSocket:
              port: valkey
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: rnnserve-valkey
spec:
  selector:
    app.kubernetes.io/name: rnnserve-valkey
  ports:
    - name: valkey
      port: 6379
      targetPort: valkey
---
# It has no password, so only the replicas may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rnnserve-valkey
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: rnnserve-valkey
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: rnnserve
      ports:
        - port: valkey
