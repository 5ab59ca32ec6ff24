# What `gpufleet bench --job` needs in the namespace llm, besides rbac.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpufleet-bench, namespace: llm}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods/attach], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpufleet-bench, namespace: llm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet-bench}
subjects: [{kind: ServiceAccount, name: gpufleet, namespace: llm}]
