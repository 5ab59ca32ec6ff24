"""A small file of each format, written for these tests."""

import json

RECIPE = """\
meta: {tasks: [text], hardware: {mi325x: unsupported}}
model:
  model_id: acme/Owl-70B
  min_vllm_version: "0.9.0"
  docker_image: {nvidia: {cu129: "acme/vllm:cu129", cu130: "acme/vllm:cu130"}}
  base_args: [--block-size, 16, "", "--max-model-len auto"]
  base_env: {LAYER: base}
variants:
  default: {precision: bf16, vram_minimum_gb: 170}
  fp8:
    model_id: acme/Owl-70B-FP8
    precision: fp8
    min_vllm_version: "0.11.0"
    tp: {h100: 2, amd: 16, default: 4}
    default_modes: {draft: eagle}
    hardware_overrides:
      mi300x:
        extra_args: [--block_size=64]
        extra_env: {ONLY: mi300x}
        docker_image: docker pull acme/rocm:1
  fp4: {model_id: acme/Owl-70B-FP4, precision: nvfp4, vram_minimum_gb: 50}
features:
  tools: {args: [--tool-call-parser, owl], hardware_overrides: {amd: {args: [--tool-call-parser, amd]}}}
  draft:
    default_mode: mtp
    modes:
      eagle: {args: [--speculative-config, '{"method": "eagle"}'], hardware: {hopper: unsupported}}
      mtp: {args: [--speculative-config, '{"method": "mtp"}']}
opt_in_features: [draft]
hardware_overrides:
  amd: {extra_args: [--block-size, "1"], extra_env: {LAYER: amd}}
  mi355x: {extra_env: {NEVER: read}}
  xpu: {extra_args: [--enforce-eager]}
compatible_strategies: [single_node_tp, single_node_dep, multi_node_tp]
strategy_hardware: {single_node_dep: {h200: unsupported}}
strategy_min_gpus: {h100: {dep: 16}}
strategy_overrides:
  single_node_dep: {hardware_overrides: {amd: {extra_args: [--all2all-backend, mori]}}}
presets: {}
dependencies: [{command: pip install owl}]
guide: |
  vllm serve acme/NotThis -tp 2
"""
PUBLISHED = json.dumps(
    {
        "hardware": "mi300x",
        "strategy": "single_node_tp",
        "deploy_type": "single_node",
        "env": {"A": "1"},
        "docker_image": "acme/rocm:1",
        "argv": ["vllm", "serve", "acme/Owl", "--tensor-parallel-size", "8"],
        "hardware_profile": {"brand": "AMD", "description": "\N{OWL}"},
    },
    indent="\t",
)
MAD = """\
- benchmark: serving
  model: acme/Owl
    acme/Lark
  tp: 4  8
  inp: 1024
  out: 128
  dtype: auto
  max_concurrency: 1 8
  env: {A: 1, B: true}
  extra_args: {--enable-prefix-caching: yes, --enforce-eager: false, -cc.use_inductor: false}
  bench_args: {--lmeval_apply_chat_template: True}
  arch_overrides:
    gfx942: {tp: 8, env: {C: 2}, max_concurrency: 4}
- benchmark: latency
  model: acme/Wren
  tp: 1
  inp: 512
  out: 16
  dtype: auto
  bs: 1 16
  extra_args: {compilation-config: '{\\"mode\\":3}'}
- {benchmark: throughput, model: acme/Wren, inp: 1, out: 1, num_prompts: 5}
"""
INFERENCEX = """\
owl-fp8-mi355x-vllm: &owl
  image: "registry.example#acme/vllm:1"
  model: acme/Owl
  model-prefix: owl
  runner: cluster:mi355x-east
  precision: fp8
  framework: vllm
  multinode: false
  scenarios:
    fixed-seq-len:
      - isl: 8192
        osl: 1024
        search-space:
          - {tp: 4, conc-start: 4, conc-end: 48}
          - {tp: 8, ep: 8, dp-attn: true, conc-list: [64], spec-decoding: mtp}
owl-sglang: {<<: *owl, framework: sglang}
owl-disagg: {<<: *owl, multinode: true}
"""
CONFIG = """\
model: acme/Owl
port: 8100
api-key: swordfish
tensor_parallel_size: 2
enable-prefix-caching: off
served-model-name: [owl, bird]
compilation-config: {mode: 3}
"""
PAGE = """\
# Owl is faster now

Here's what I ran; vllm serve picks the rest. Don't `export VLLM_NO=1`.

```console
$ pip install owl
$ export VLLM_ROCM_USE_AITER=1 HF_TOKEN=hf_AAAAbbbbCCCCddddEEEEffff
$ TP=${TP:-4}; ARGS=(--max-num-seqs $((TP * 8)))
$ docker run --rm -it -p 9000:8000 -v /srv/models:/models:ro -e VLLM_ROCM_USE_AITER -e HF_TOKEN \\
>   -e HIP_VISIBLE_DEVICES=0,1,2,3 --cap-add SYS_PTRACE --shm-size=8g vllm/vllm-openai-rocm:v0.27.1 \\
>   /models/owl -tp $TP "${ARGS[@]}" -cc '{"mode": 3}'
INFO starting
```

for c in 1 8; do
  vllm bench serve --model owl --random-input-len 2048 --max-concurrency $c \\
    --num-prompts $((c * 10)) --profile
done
"""
SCRIPT = """\
#!/bin/bash
set -a; : "${TP:=2}"; M=acme/Owl; declare -x A="$(date) ${M##*/}" B=$'a\\tb'
[ -z "$EP" ] && F=(--x "<a>") || F+=(--y)
if [[ $TP -gt 1 ]]; then N=$(( (TP + 1) * 2 )); elif true; then N=1; else unset N; fi
case $N in 1) C=1;; esac
cat > c.yaml <<EOF
dtype: auto
EOF
run() { sudo env D=1 vllm serve "$M" --config c.yaml -O3 -tp $TP ${F[@]} --port 9 2>&1 | tee log; }
podman run --mount type=bind,src=/a,dst=/b,ro --gpus device=0 --entrypoint bash acme/vllm \\
  -c "python -m vllm.entrypoints.openai.api_server --model $M --host localhost"
"""
ALL = {
    "script": SCRIPT,
    "recipe": RECIPE,
    "published": PUBLISHED,
    "mad": MAD,
    "inferencex": INFERENCEX,
    "config": CONFIG,
    "page": PAGE,
}
