# Llama 3.1 FP8 on 8 x MI300X, as published in 2024 for vLLM 0.6.1
#
# Source: AMD's vLLM container notes of September 2024 (ROCm 6.2). For a current vLLM, take llama-3-1-fp8.
# The authors' figures, not reproduced by gpufleet: on MMLU-Pro biology, 5-shot, the 405B model scores 0.8466
# in FP16 and 0.848 in FP8, with a standard error of 0.0135.
#
# They also tune GEMMs: one run with PYTORCH_TUNABLEOP_ENABLED=1 and PYTORCH_TUNABLEOP_TUNING=1 writes CSV
# files, and later runs keep those and set PYTORCH_TUNABLEOP_TUNING=0. That step is not in this file.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-70b-fp8-2024}
spec:
  model: amd/Meta-Llama-3.1-70B-Instruct-FP8-KV
  engine:
    version: "0.6.1"
    # The development image that the notes name. It is in a personal account, so vet it before use.
    image: powderluv/vllm_dev_channel:ROCm6.2_hipblaslt0.10.0_pytorch2.5_vllm0.6.1_cython_09192024
  requires: {arch: gfx942}
  args:
    tensor-parallel-size: 8  # 1 works too
    dtype: float16
    quantization: fp8
    kv-cache-dtype: fp8
    max-model-len: 8192
    swap-space: 16
    disable-log-requests: true
  env:
    HIP_FORCE_DEV_KERNARG: 1
    NCCL_MIN_NCHANNELS: 112
    TOKENIZERS_PARALLELISM: false
    RAY_EXPERIMENTAL_NOSET_ROCR_VISIBLE_DEVICES: 1
    PYTORCH_TUNABLEOP_ROCBLAS_ENABLED: 0
    VLLM_USE_TRITON_FLASH_ATTN: 0
    VLLM_USE_ROCM_CUSTOM_PAGED_ATTN: 1
    VLLM_INSTALL_PUNICA_KERNELS: 1
    VLLM_FP8_PADDING: 1
    VLLM_FP8_ACT_PADDING: 1
    VLLM_FP8_WEIGHT_PADDING: 1
    VLLM_FP8_REDUCE_CONV: 1
    VLLM_SCHED_PREFILL_KVC_FREEPCT: 31.0
---
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-405b-fp8-2024}
spec:
  extends: llama-70b-fp8-2024
  model: amd/Meta-Llama-3.1-405B-Instruct-FP8-KV
  args: {distributed-executor-backend: mp, gpu-memory-utilization: 0.99}
  startTimeout: 2h
---
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-8b-fp8-2024}  # small enough for one CPX partition, which the 70B model is not
spec:
  extends: llama-70b-fp8-2024
  model: amd/Meta-Llama-3.1-8B-Instruct-FP8-KV
  args: {tensor-parallel-size: 1, max-model-len: 4608}
---
apiVersion: gpufleet/v1
kind: HostProfile
metadata: {name: mi300x-2024}
spec:
  numaBalancing: false  # a GPU can stall with it on
  powerCapWatts: 750
  # For a server on each partition, deploy llama-8b-fp8-2024 with `replicas: fill` and add:
  # computePartition: cpx
  # memoryPartition: nps4
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: mi300x-2024}
spec:
  local: {runtime: docker}  # this machine, as root; or ssh: {inventory: hosts.ini}
  hardware: mi300x
  hostProfile: mi300x-2024
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: llama-70b-2024}
spec:
  profile: llama-70b-fp8-2024
  pool: mi300x-2024
  secrets:
    HF_TOKEN: {env: HF_TOKEN}
---
apiVersion: gpufleet/v1
kind: LoadTest
metadata: {name: steady-4k-2024}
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
metadata: {name: llama-405b-offline-2024}
spec:
  profiles: [llama-405b-fp8-2024]
  pool: mi300x-2024
  latency:
    - {inputLen: 128, outputLen: 128, batchSize: 32}
  throughput:
    - {inputLen: 128, outputLen: 128, numPrompts: 2000}
  accuracy:
    - {task: mmlu_pro_biology, fewShot: 5}
