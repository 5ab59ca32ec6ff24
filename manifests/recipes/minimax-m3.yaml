# MiniMax-M3 MXFP4 and MXFP8 with EAGLE3 drafts on MI355X
#
# Source: https://github.com/SemiAnalysisAI/InferenceX/pull/1955, and that project's 8k/1k configs, which it
# archived in August 2026. gpufleet has never run them on a GPU. The images are the nightly builds that those
# configs name; if one is gone from the registry, take a later release.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: minimax-m3}  # what both precisions share
spec:
  requires: {arch: gfx950}
  args:
    tensor-parallel-size: 4
    max-model-len: 9472
    block-size: 128
    language-model-only: true
    enable-prefix-caching: false
    attention-backend: TRITON_ATTN
    moe-backend: aiter  # without it, MXFP4 with expert parallelism hung at start
    tool-call-parser: minimax_m3
    reasoning-parser: minimax_m3
    enable-auto-tool-choice: true
  env:
    VLLM_ROCM_USE_AITER: 1
    VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: 1
    VLLM_USE_BREAKABLE_CUDAGRAPH: 0
    VLLM_ENGINE_READY_TIMEOUT_S: 3600
  startTimeout: 2h
---
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: minimax-m3-mxfp4}
spec:
  extends: minimax-m3
  model: amd/MiniMax-M3-MXFP4
  engine:
    image: vllm/vllm-openai-rocm:nightly-3f5a1e1733200760169ff31ebe60a271072b199e
  args:
    trust-remote-code: true
    speculative-config: {method: eagle3, model: Inferact/MiniMax-M3-EAGLE3, num_speculative_tokens: 3}
  env:
    VLLM_ROCM_USE_AITER_MOE: 1
---
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: minimax-m3-mxfp8}
spec:
  extends: minimax-m3
  model: MiniMaxAI/MiniMax-M3-MXFP8
  engine:
    image: vllm/vllm-openai-rocm:nightly-09663abde0f50944a8d5ea30120666024b503faa
  args:
    kv-cache-dtype: fp8
    linear-backend: emulation
    max-num-batched-tokens: 32768
    speculative-config:
      method: eagle3
      model: Inferact/MiniMax-M3-EAGLE3
      num_speculative_tokens: 3
      attention_backend: TRITON_ATTN
  env:
    VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT6
  overrides:
    # Before vLLM's pull request 47158, AITER with expert parallelism gave wrong answers at this precision.
    - when: {args: {enable-expert-parallel: true}}
      env: {VLLM_ROCM_USE_AITER: 0}
---
apiVersion: gpufleet/v1
kind: HostProfile
metadata: {name: mi355x-node}
spec:
  numaBalancing: false  # AMD's general advice; the source names no host setting
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: mi355x-node}
spec:
  local: {runtime: docker}  # this machine, as root; or ssh: {inventory: hosts.ini}
  hardware: mi355x
  hostProfile: mi355x-node
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: minimax}
spec:
  profile: minimax-m3-mxfp4
  pool: mi355x-node
  replicas: 2
---
apiVersion: gpufleet/v1
kind: LoadTest
metadata: {name: chat-8k}
spec:
  backend: openai-chat  # drafts are accepted less often without the chat template
  inputLen: 8192  # the authors vary both lengths; here they are fixed
  outputLen: 1024
  concurrency: [1, 2, 4, 8, 16, 32, 64]
  ignoreEos: true
---
apiVersion: gpufleet/v1
kind: Sweep
metadata: {name: minimax-layouts}
spec:
  profiles: [minimax-m3-mxfp4, minimax-m3-mxfp8]
  pool: mi355x-node
  loadTest: chat-8k
  matrix:
    args:
      tensor-parallel-size: [4, 8]
      enable-expert-parallel: [null, true]
  exclude:
    - args: {tensor-parallel-size: 4, enable-expert-parallel: true}
