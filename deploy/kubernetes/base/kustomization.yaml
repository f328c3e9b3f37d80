apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [coordinator.yaml, workers.yaml]
images:
  - {name: eagerly, newName: eagerly, newTag: latest}  # Set these to the image that you pushed.
