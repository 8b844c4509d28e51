# kubectl apply --kustomize deploy/kubernetes

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [model.yaml]
configMapGenerator:
  - name: spanloom
    files: [spanloom.toml]
# Name your own builds here.
images:
  - {name: spanloom, newName: registry.example.com/spanloom}
  - {name: model-server, newName: registry.example.com/model-server}
