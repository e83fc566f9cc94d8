apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - name: rnnserve
    newTag: 0.2.0-cuda
patches:
  - path: deployment.yaml
  - path: autoscaler.yaml
