# One model on MI300X and MI355X nodes, behind the Service `llama` in the namespace llm.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-70b}
spec:
  model: meta-llama/Llama-3.3-70B-Instruct
  engine:
    image: vllm/vllm-openai-rocm:v0.27.1
  args:
    tensor-parallel-size: 2
    max-model-len: 32768
  env: {VLLM_ROCM_USE_AITER: 1}
  overrides:
    - when: {gpu: mi355x}
      args: {tensor-parallel-size: 1}
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: cluster}
spec:
  kubernetes:
    namespace: llm
    weightCacheClaim: weights
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: llama}
spec:
  profile: llama-70b
  pool: cluster
  replicas: {mi300x: 2, mi355x: 4}
  secrets:
    HF_TOKEN: {env: HF_TOKEN}
    VLLM_API_KEY: {kubernetesSecret: {name: llama-api, key: key}}
  pod:
    cpu: 16
    memory: 192Gi
    labels: {team: inference}
    tolerations: [{key: dedicated, value: llm, effect: NoSchedule}]
  rollout: {drainTimeout: 2m}
