# One model on AMD and NVIDIA hosts, in the makers' own images under podman.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-70b-images}
spec:
  model: meta-llama/Llama-3.3-70B-Instruct
  engine:
    image:
      amd: vllm/vllm-openai-rocm:v0.27.1
      nvidia: vllm/vllm-openai:v0.27.1
  args:
    tensor-parallel-size: 4
    max-model-len: 32768
  overrides:
    - when: {gpu: mi300x}
      args: {tensor-parallel-size: 2}
      env: {VLLM_ROCM_USE_AITER: 1}
---
apiVersion: gpufleet/v1
kind: HostProfile
metadata: {name: serving}
spec:
  numaBalancing: false
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: rack-1}
spec:
  ssh: {inventory: hosts.ini, group: gpu, runtime: podman}
  hostProfile: serving
  weightCache: /data/gpufleet
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: llama-on-hosts}
spec:
  profile: llama-70b-images
  pool: rack-1
  replicas: {mi300x: 8, h100: 2}
  secrets:
    HF_TOKEN: {env: HF_TOKEN}
    VLLM_API_KEY: {env: LLAMA_API_KEY}
