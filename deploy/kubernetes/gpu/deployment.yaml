apiVersion: apps/v1
kind: Deployment
metadata:
  name: rnnserve
spec:
  replicas: 2
  strategy:
    rollingUpdate: # a spare pod would wait for a spare GPU
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: rnnserve
          resources:
            requests:
              memory: 6Gi
            limits:
              memory: 6Gi # also CUDA's libraries and the pinned buffers
              nvidia.com/gpu: 1
