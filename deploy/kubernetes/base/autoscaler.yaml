apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: rnnserve
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: rnnserve
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          # Small requests fill the event loop's one core first, and that is 50% of the request.
          averageUtilization: 40
