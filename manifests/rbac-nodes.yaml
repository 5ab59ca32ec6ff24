# Beside rbac.yaml, for a Pool with a hostProfile and for `drain`: cordoning nodes and evicting their pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpufleet-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpufleet-nodes-llm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-nodes}
subjects: [{kind: ServiceAccount, name: gpufleet, namespace: llm}]
