# Qwen3.5-9B AWQ on 8 x Radeon Pro V340 (16 dies of gfx900), with a fork of vLLM
#
# Source: https://github.com/larkinwc/vllm-gfx908/pull/69, on ROCm 7.2.4. The fork has no image: build it on
# the host. The authors' figures, in output tokens/s, not reproduced by gpufleet:
#
#   Layout     Concurrency 1  8     32
#   TP4        52.3           48.9  220
#   TP2 x PP2  32.5           54.8  176
#   TP8        14.7           12.7  61.8
#
# TP16 spans both sockets and stalls. An 80 W cap (stock is 110 W) cost them no throughput, and the knee is
# near 70 W. WikiText-2 perplexity was 9.8885 with this KV cache format, against 9.8879.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: qwen-9b-awq}
spec:
  model: QuantTrio/Qwen3.5-9B-AWQ
  engine:
    command: [/opt/vllm-gfx900/bin/vllm, serve]  # where you built the fork
  requires: {arch: gfx900}
  args:
    tensor-parallel-size: 4  # within one socket; gpufleet keeps a replica on one NUMA node where it can
    dtype: float16  # gfx900 has no bf16
    language-model-only: true
    kv-cache-dtype: turboquant_k8v4
    max-model-len: 16384
    max-num-seqs: 32
    compilation-config:
      mode: 0  # NONE: Inductor crashes on gfx900
      cudagraph_mode: FULL_DECODE_ONLY
      cudagraph_capture_sizes: [1, 2, 4, 8, 16, 32]  # a batch above the last runs without graphs
  startTimeout: 45m  # the authors' first start took 647 s of Triton autotuning, and later ones 63 s
  overrides:
    - when: {args: {pipeline-parallel-size: 2}}
      args: {async-scheduling: false}
---
apiVersion: gpufleet/v1
kind: HostProfile
metadata: {name: v340}
spec:
  powerCapWatts: 80
  resetMethod: mode1  # the default reset left a hung GPU dead
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: v340}
spec:
  local: {runtime: process}  # this machine, as root; or ssh: {inventory: hosts.ini}
  hardware: v340
  hostProfile: v340
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: qwen-9b}
spec:
  profile: qwen-9b-awq
  pool: v340
  replicas: 4  # one independent server for each group of four dies
---
apiVersion: gpufleet/v1
kind: LoadTest
metadata: {name: v340-decode}
spec:
  concurrency: [1, 8, 32]  # the authors' levels; the lengths are gpufleet's choice
  inputLen: 512
  outputLen: 256
  ignoreEos: true
---
apiVersion: gpufleet/v1
kind: Sweep
metadata: {name: v340-layouts}
spec:
  profiles: [qwen-9b-awq]
  pool: v340
  loadTest: v340-decode
  matrix:
    args:
      tensor-parallel-size: [2, 4, 8]
      pipeline-parallel-size: [1, 2]
  exclude:
    - args: {tensor-parallel-size: 2, pipeline-parallel-size: 1}
    - args: {tensor-parallel-size: 4, pipeline-parallel-size: 2}
    - args: {tensor-parallel-size: 8, pipeline-parallel-size: 2}
