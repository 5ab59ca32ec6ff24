# A rule fires when all of `when` holds:
#   arch                 the GPU is one of these
#   lacks                the GPU has no hardware support for this type (hardware/table.yaml)
#   since, before        the vLLM version; a rule with either is silent on an unknown one, unless orUnknownVersion
#   traits               facts about the launch, from traits.py
#   headsPerGpuOutside   attention heads / tensor-parallel-size is none of these
# It warns, unless `severity: error` says that the start is certain to fail.
# Version bounds come from reading each release's source.

- id: emulated-fp8
  when: {lacks: fp8, traits: [fp8]}
  field: [model]
  reason: "{product} has no FP8 arithmetic, so these weights are widened in software, or refused"
  fix: serve a 16-bit, AWQ or GPTQ checkpoint here, or keep the profile off this GPU with `requires`
  source: vllm/model_executor/layers/quantization/fp8.py
- id: emulated-fp4
  when: {lacks: mxfp4, traits: [mxfp4]}
  field: [model]
  reason: "{product} has no MXFP4 arithmetic, so these weights are emulated, which is slower"
  fix: "serve an FP8 checkpoint here, or set `requires: {{arch: [gfx950, sm_100]}}`; emulating a Quark
    checkpoint needs amd-quark"
  source: https://github.com/vllm-project/vllm/pull/25135
- id: emulated-fp4
  when: {lacks: nvfp4, traits: [nvfp4]}
  field: [model]
  reason: "{product} has no NVFP4 arithmetic, so these weights are emulated, or refused"
  fix: "serve an FP8 checkpoint here, or set `requires: {{arch: sm_100}}`"
  source: vllm/model_executor/layers/quantization/modelopt.py
- id: emulated-bf16
  when: {lacks: bf16, traits: [bf16]}
  field: [args, dtype]
  reason: the model would run in bfloat16, which {product} does not have
  fix: "set dtype: float16"
  source: https://github.com/larkinwc/vllm-gfx908/pull/69
- id: pipeline-async
  when: {arch: [gfx900], traits: [pipeline-parallel, async-scheduling]}
  field: [args, pipeline-parallel-size]
  reason: on gfx900, pipeline parallelism is reported to work only without async scheduling
  fix: "set async-scheduling: false"
  source: https://github.com/larkinwc/vllm-gfx908/pull/69

- id: aiter-off
  when: {arch: [gfx942, gfx950], since: 0.9.0, orUnknownVersion: true, traits: [aiter-unset]}
  field: [env]
  reason: VLLM_ROCM_USE_AITER is not set, and is off by default; one model ran 1.7 to 3.7 times slower
    without AITER and its attention backend
  fix: "set VLLM_ROCM_USE_AITER: 1 as AMD's recipes do, or 0 if you mean it"
  source: https://github.com/vllm-project/vllm/issues/56945
- id: aiter-unsupported
  when: {arch: [gfx900, gfx908, gfx90a], traits: [aiter]}
  field: [env, VLLM_ROCM_USE_AITER]
  reason: AMD supports AITER on gfx942 and gfx950, not on {product}
  fix: "set VLLM_ROCM_USE_AITER: 0 for this GPU"
  source: https://github.com/ROCm/legacy-rocm-build/pull/5626
- id: aiter-fp4-kernel
  when: {arch: [gfx942], since: 0.15.0, before: 0.17.0, traits: [aiter-fp4bmm, mla]}
  field: [env, VLLM_ROCM_USE_AITER]
  reason: with AITER on, vLLM {version} picks an FP4 kernel that gfx942 lacks, and can crash after loading
  fix: set VLLM_ROCM_USE_AITER_FP4BMM=0 in env, or move to vLLM 0.17.1
  source: https://github.com/vllm-project/vllm/issues/34641
- id: aiter-fp4-kernel
  when: {arch: [gfx942], before: 0.17.0, traits: [aiter-fp4-asm-gemm, mxfp4]}
  field: [env, VLLM_ROCM_USE_AITER_FP4_ASM_GEMM]
  reason: this kernel uses instructions that only gfx950 has, and vLLM {version} does not check
  fix: set VLLM_ROCM_USE_AITER_FP4_ASM_GEMM=0 for this GPU
  source: https://github.com/vllm-project/vllm/pull/35250
- &mla-heads
  id: aiter-mla-heads
  severity: error
  when: {arch: [gfx942, gfx950], since: 0.9.2, before: 0.18.0, traits: [aiter-mla], headsPerGpuOutside: [16, 128]}
  field: [args, tensor-parallel-size]
  reason: AITER's MLA in vLLM {version} does not take {heads} heads on a GPU
  fix: "{other_tp}, or set VLLM_ROCM_USE_AITER_MLA: 0"
  source: https://github.com/vllm-project/vllm/pull/35850
- <<: *mla-heads
  when: {arch: [gfx942, gfx950], since: 0.18.0, before: 0.20.0, traits: [aiter-mla],
         headsPerGpuOutside: [4, 8, 16, 32, 48, 64, 80, 96, 112, 128]}
- <<: *mla-heads
  when: {arch: [gfx942, gfx950], since: 0.20.0, before: 0.27.0, traits: [aiter-mla],
         headsPerGpuOutside: [1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256]}
  source: vllm/v1/attention/backends/mla/rocm_aiter_mla.py
- id: aiter-expert-mask
  when: {arch: [gfx950], before: 0.26.0, orUnknownVersion: true,
         traits: [aiter-moe, expert-parallel, minimax-m3, mxfp8]}
  field: [args, enable-expert-parallel]
  reason: before vLLM 0.26, MiniMax-M3 MXFP8 starts but answers badly with both AITER and expert parallelism
  fix: "use vLLM 0.26 or later, or set VLLM_ROCM_USE_AITER: 0; either way, check its accuracy"
  source: https://github.com/vllm-project/vllm/pull/47158
- id: aiter-expert-mask
  when: {arch: [gfx942, gfx950], before: 0.28.0, traits: [aiter-moe, expert-parallel, int4]}
  field: [args, enable-expert-parallel]
  reason: before vLLM 0.28, INT4 experts can start but answer nonsense with both AITER and expert parallelism
  fix: "use vLLM 0.28 or later, or set VLLM_ROCM_USE_AITER_MOE: 0; either way, check its accuracy"
  source: https://github.com/vllm-project/vllm/pull/49758

- id: tool-parser-missing
  severity: error
  when: {since: 0.8.0, orUnknownVersion: true, traits: [tools-without-parser]}
  field: [args, enable-auto-tool-choice]
  reason: vLLM refuses --enable-auto-tool-choice without --tool-call-parser
  fix: set tool-call-parser to the one for this model
  source: validate_parsed_serve_args in vLLM's cli_args.py
- id: memory-share
  severity: error
  when: {traits: [share-above-one]}
  field: [args, gpu-memory-utilization]
  reason: gpu-memory-utilization is a share of the device, and vLLM refuses one above 1
  fix: write 0.9 for 90%
  source: CacheConfig in vllm/config/cache.py
- id: context-too-long
  when: {traits: [beyond-context]}
  field: [args, max-model-len]
  reason: "{context:,} tokens are more than the model's config allows, which vLLM refuses"
  fix: lower max-model-len, or give the model rope scaling with hf-overrides
  source: _get_and_verify_max_len in vllm/config/model.py
- id: graphs-too-small
  when: {traits: [graphs-too-small]}
  field: [args, compilation-config]
  reason: graphs are captured for batches up to {captured}, so LoadTest {test} runs its {batch} streams without them
  fix: add capture sizes up to {batch}
  source: https://github.com/larkinwc/vllm-gfx908/pull/69
- &too-long
  id: load-test-too-long
  when: {traits: [test-too-long]}
  field: [args, max-model-len]
  reason: LoadTest {test} sends up to {tokens:,} tokens a request, and vLLM refuses more than {context:,}
  fix: "set max-model-len: {tokens}, or shorten the test"
  source: vLLM answers such a request with status 400
- <<: *too-long
  severity: error
  when: {traits: [gate-too-long]}
