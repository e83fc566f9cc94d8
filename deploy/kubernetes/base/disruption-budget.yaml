apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rnnserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: rnnserve
