# Llama 3.1 405B MXFP4 on one MI355X, as published in 2025 just before vLLM 0.11
#
# Source: https://github.com/vllm-project/vllm/pull/25135. For a current vLLM, take llama-405b-mxfp4.
# The authors' figures for the load test below, not reproduced by gpufleet:
#
#   Build        Output tok/s  Total tok/s  TTFT median / P99 ms  TPOT median / P99 ms
#   upstream     793.27        1584.66      5150.59 / 13542.02    76.05 / 79.35
#   development  788.62        1575.37      5156.42 / 14143.78    76.44 / 79.86
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-405b-mxfp4-2025}
spec:
  model: amd/Llama-3.1-405B-Instruct-MXFP4-Preview  # the authors served it from a local folder
  engine:
    # The authors built the pull request's branch. This is the last release before it, and has all their flags.
    # Give your own build as `image`, or put its `vllm` on the host's PATH.
    version: "0.10.2"
  requires: {arch: gfx950}  # elsewhere FP4 is emulated, which needs amd-quark
  args:
    tensor-parallel-size: 1
    dtype: auto
    kv-cache-dtype: fp8
    max-model-len: 8192
    max-num-seqs: 64
    max-num-batched-tokens: 8192
    gpu-memory-utilization: 0.85
    distributed-executor-backend: mp
    trust-remote-code: true
    enable-prefix-caching: false
    async-scheduling: true
    swap-space: 64
    disable-log-requests: true
    max-seq-len-to-capture: 8192
    compilation-config:
      cudagraph_mode: FULL
      custom_ops: [+rms_norm, +silu_and_mul, +quant_fp8]
      splitting_ops: []
      pass_config: {enable_attn_fusion: true, enable_noop: true, enable_fusion: true}
  env:
    VLLM_ROCM_USE_AITER: 1
    VLLM_ROCM_USE_AITER_MHA: 0
    VLLM_ROCM_USE_AITER_RMSNORM: 1
    VLLM_ROCM_USE_AITER_FP4_ASM_GEMM: 1
    VLLM_ROCM_USE_TRITON_ROPE: 1
    VLLM_USE_AITER_UNIFIED_ATTENTION: 0
    VLLM_USE_V1: 1
    VLLM_V1_USE_PREFILL_DECODE_ATTENTION: 1
    VLLM_DISABLE_COMPILE_CACHE: 1
    USE_FASTSAFETENSOR: 1
    SAFETENSORS_FAST_GPU: 1
    AMDGCN_USE_BUFFER_OPS: 1
    TRITON_HIP_USE_ASYNC_COPY: 1
    TRITON_HIP_USE_BLOCK_PINGPONG: 1
    TRITON_HIP_ASYNC_COPY_BYPASS_PERMUTE: 1
    TRITON_HIP_ASYNC_FAST_SWIZZLE: 1
  startTimeout: 2h
---
apiVersion: gpufleet/v1
kind: HostProfile
metadata: {name: mi355x-2025}
spec:
  numaBalancing: false  # AMD's general advice; the source names no host setting
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: mi355x-2025}
spec:
  local: {runtime: process}  # this machine, as root; or ssh: {inventory: hosts.ini}
  hardware: mi355x
  hostProfile: mi355x-2025
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: llama-405b-2025}
spec:
  profile: llama-405b-mxfp4-2025
  pool: mi355x-2025
  # To choose the GPU, as the authors did, take its address from `gpufleet facts`:
  # placement: {gpus: ["0000:e5:00.0"]}
  secrets:
    HF_TOKEN: {env: HF_TOKEN}
---
apiVersion: gpufleet/v1
kind: LoadTest
metadata: {name: batch-64-2025}
spec:
  inputLen: 1024
  outputLen: 1024
  concurrency: 64
  numPrompts: 320
  ignoreEos: true
