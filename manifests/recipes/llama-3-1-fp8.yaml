# Llama 3.1 FP8 on 8 x MI300X, for vLLM 0.35
#
# Source: AMD's vLLM container notes of September 2024; llama-3-1-fp8-2024 has them as published.
# This is gpufleet's update of them. It has never run on a GPU, and their figures do not apply to it.
# - --swap-space and the old VLLM_* variables are gone from vLLM, and requests are no longer logged by default.
# - The checkpoint names its own quantisation, and AITER is on, both as in ROCm MAD's current configs.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-70b-fp8}
spec:
  model: amd/Llama-3.1-70B-Instruct-FP8-KV
  engine:
    image: vllm/vllm-openai-rocm:v0.35.0
  requires: {arch: gfx942}
  args:
    tensor-parallel-size: 8  # 1 works too
    dtype: float16
    kv-cache-dtype: fp8
    max-model-len: 8192
  env:
    VLLM_ROCM_USE_AITER: 1
    HIP_FORCE_DEV_KERNARG: 1
    NCCL_MIN_NCHANNELS: 112
    TOKENIZERS_PARALLELISM: false
---
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-405b-fp8}
spec:
  extends: llama-70b-fp8
  model: amd/Llama-3.1-405B-Instruct-FP8-KV
  args: {distributed-executor-backend: mp}
  startTimeout: 2h
---
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-8b-fp8}  # small enough for one CPX partition, which the 70B model is not
spec:
  extends: llama-70b-fp8
  model: amd/Llama-3.1-8B-Instruct-FP8-KV
  args: {tensor-parallel-size: 1, max-model-len: 4608}
---
apiVersion: gpufleet/v1
kind: HostProfile
metadata: {name: mi300x}
spec:
  numaBalancing: false  # a GPU can stall with it on
  powerCapWatts: 750
  # For a server on each partition, deploy llama-8b-fp8 with `replicas: fill` and add:
  # computePartition: cpx
  # memoryPartition: nps4
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: mi300x}
spec:
  local: {runtime: docker}  # this machine, as root; or ssh: {inventory: hosts.ini}
  hardware: mi300x
  hostProfile: mi300x
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: llama-70b}
spec:
  profile: llama-70b-fp8
  pool: mi300x
  secrets:
    HF_TOKEN: {env: HF_TOKEN}
---
apiVersion: gpufleet/v1
kind: LoadTest
metadata: {name: steady-4k}
spec:
  inputLen: 4096
  outputLen: 512
  numPrompts: 500
  requestRate: 1
  burstiness: 1000000  # evenly spaced
  ignoreEos: true
---
apiVersion: gpufleet/v1
kind: Sweep
metadata: {name: llama-405b-offline}
spec:
  profiles: [llama-405b-fp8]
  pool: mi300x
  latency:
    - {inputLen: 128, outputLen: 128, batchSize: 32}
  throughput:
    - {inputLen: 128, outputLen: 128, numPrompts: 2000}
  accuracy:
    - {task: mmlu_pro_biology, fewShot: 5}
