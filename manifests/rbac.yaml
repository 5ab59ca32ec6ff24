# All that gpufleet needs to plan, apply, watch and destroy deployments in the namespace llm.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpufleet, namespace: llm}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpufleet, namespace: llm}
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [list, create, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, create, patch, delete]}
  # Only for deployments that have secrets.
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, create, patch, delete]}
  # The pool's record, and its lock.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, update, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
  # Pods are created to fetch an image or weights, patched to be routed or unrouted, and deleted when they fail.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpufleet, namespace: llm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet}
subjects: [{kind: ServiceAccount, name: gpufleet, namespace: llm}]
---
# Optional if the Pool names its hardware. It lets a plan see GPU types and count the free GPUs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpufleet-capacity}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpufleet-capacity-llm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-capacity}
subjects: [{kind: ServiceAccount, name: gpufleet, namespace: llm}]
