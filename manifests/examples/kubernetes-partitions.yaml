# Splits each MI300X of the labelled nodes into eight devices, and serves a small model on every one.
apiVersion: gpufleet/v1
kind: HostProfile
metadata: {name: cpx}
spec:
  numaBalancing: false
  computePartition: cpx
  memoryPartition: nps4
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: partitioned}
spec:
  kubernetes:
    namespace: llm
    nodeSelector: {pool: small-models}
  hardware: mi300x
  hostProfile: cpx
---
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: qwen-4b}
spec:
  model: Qwen/Qwen3-4B
  engine:
    image: vllm/vllm-openai-rocm:v0.27.1
  args: {max-model-len: 8192}
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: small}
spec:
  profile: qwen-4b
  pool: partitioned
  replicas: 64  # or `fill`, which cannot be rendered without the nodes
  # Emptying a node for the next change of partitions takes all 64 at once.
  rollout: {maxUnavailable: 64}
