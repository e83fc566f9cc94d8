# CPU use says little about a GPU's load, so this overlay has a fixed number of replicas.
$patch: delete
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: rnnserve
