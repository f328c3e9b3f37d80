# Runs three coordinators that keep their state in etcd instead of on a volume. You must provide the etcd cluster.
# Replace etcd-N.etcd below with its addresses.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: StatefulSet, name: coordinator}
    patch: |-
      - {op: replace, path: /spec/replicas, value: 3}
      - op: replace
        path: /spec/template/spec/containers/0/args/1
        value: --state=etcd://etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379/eagerly
      - {op: remove, path: /spec/template/spec/containers/0/volumeMounts/2}
      - {op: remove, path: /spec/volumeClaimTemplates}
  - target: {kind: StatefulSet, name: worker}
    patch: |-
      - op: replace
        path: /spec/template/spec/containers/0/env/0/value
        value: coordinator-0.coordinator:7411,coordinator-1.coordinator:7411,coordinator-2.coordinator:7411
