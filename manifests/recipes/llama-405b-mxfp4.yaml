# Llama 3.1 405B MXFP4 on one MI355X, for vLLM 0.35
#
# Source: https://github.com/vllm-project/vllm/pull/25135; llama-405b-mxfp4-2025 has it as published.
# This is gpufleet's update of it. It has never run on a GPU, and the authors' figures do not apply to it.
# - --swap-space, --max-seq-len-to-capture and five VLLM_* variables are gone from vLLM, and requests are no
#   longer logged by default.
# - The pass_config keys have their new names, and the attention backend is now chosen by a flag.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: llama-405b-mxfp4}
spec:
  model: amd/Llama-3.1-405B-Instruct-MXFP4-Preview  # the authors served it from a local folder
  engine:
    image: vllm/vllm-openai-rocm:v0.35.0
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
    attention-backend: ROCM_ATTN
    compilation-config:
      cudagraph_mode: FULL
      custom_ops: [+rms_norm, +silu_and_mul, +quant_fp8]
      splitting_ops: []
      pass_config: {fuse_attn_quant: true, eliminate_noops: true, fuse_norm_quant: true, fuse_act_quant: true}
  env:
    VLLM_ROCM_USE_AITER: 1
    VLLM_ROCM_USE_AITER_MHA: 0
    VLLM_ROCM_USE_AITER_RMSNORM: 1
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
metadata: {name: mi355x}
spec:
  numaBalancing: false  # AMD's general advice; the source names no host setting
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: mi355x}
spec:
  local: {runtime: docker}  # this machine, as root; or ssh: {inventory: hosts.ini}
  hardware: mi355x
  hostProfile: mi355x
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: llama-405b}
spec:
  profile: llama-405b-mxfp4
  pool: mi355x
  # To choose the GPU, as the authors did, take its address from `gpufleet facts`:
  # placement: {gpus: ["0000:e5:00.0"]}
  secrets:
    HF_TOKEN: {env: HF_TOKEN}
---
apiVersion: gpufleet/v1
kind: LoadTest
metadata: {name: batch-64}
spec:
  inputLen: 1024
  outputLen: 1024
  concurrency: 64
  numPrompts: 320
  ignoreEos: true
