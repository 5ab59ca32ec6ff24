# Memory is per PCI function: an MI250 module and a V340 card each appear as two GPUs.
# `dtypes` are those with hardware support. `labels` match a product's name, lower case with dashes,
# as nvidia-smi and both vendors' node labellers spell it; the first entry that matches wins.
- {name: v340, vendor: amd, product: AMD Radeon Pro V340, arch: gfx900, vramMib: 16384,
   deviceIds: ["6860", "6864", "686c"], dtypes: [fp16], labels: ["*v340*"]}
- {name: mi100, vendor: amd, product: AMD Instinct MI100, arch: gfx908, vramMib: 32768,
   deviceIds: ["738c", "738e"], dtypes: [fp16, bf16], labels: ["*mi100*"]}
- {name: mi210, vendor: amd, product: AMD Instinct MI210, arch: gfx90a, vramMib: 65536,
   deviceIds: ["740f", "7410"], dtypes: [fp16, bf16], labels: ["*mi210*"]}
- {name: mi250, vendor: amd, product: AMD Instinct MI250, arch: gfx90a, vramMib: 65536,
   deviceIds: ["7408", "740c"], dtypes: [fp16, bf16], labels: ["*mi250*"], aliases: [mi250x]}
- {name: mi300a, vendor: amd, product: AMD Instinct MI300A, arch: gfx942, vramMib: 131072,
   deviceIds: ["74a0"], dtypes: [fp16, bf16, fp8], labels: ["*mi300a*"]}
- {name: mi300x, vendor: amd, product: AMD Instinct MI300X, arch: gfx942, vramMib: 196608,
   deviceIds: ["74a1", "74a9", "74b5", "74bd"], dtypes: [fp16, bf16, fp8], labels: ["*mi300x*"]}
- {name: mi308x, vendor: amd, product: AMD Instinct MI308X, arch: gfx942, vramMib: 196608,
   deviceIds: ["74a2", "74a8", "74b6", "74bc"], dtypes: [fp16, bf16, fp8], labels: ["*mi308x*"]}
- {name: mi325x, vendor: amd, product: AMD Instinct MI325X, arch: gfx942, vramMib: 262144,
   deviceIds: ["74a5", "74b9"], dtypes: [fp16, bf16, fp8], labels: ["*mi325x*"]}
- {name: mi350x, vendor: amd, product: AMD Instinct MI350X, arch: gfx950, vramMib: 294912,
   deviceIds: ["75a0", "75b0"], dtypes: [fp16, bf16, fp8, mxfp4], labels: ["*mi350x*"]}
- {name: mi355x, vendor: amd, product: AMD Instinct MI355X, arch: gfx950, vramMib: 294912,
   deviceIds: ["75a3", "75b3"], dtypes: [fp16, bf16, fp8, mxfp4], labels: ["*mi355x*"]}
- {name: a100-40gb, vendor: nvidia, product: NVIDIA A100 40GB, arch: sm_80, vramMib: 40960,
   deviceIds: ["20b0", "20f1"], dtypes: [fp16, bf16], labels: ["*-a100-*40gb*"]}
- {name: a100, vendor: nvidia, product: NVIDIA A100 80GB, arch: sm_80, vramMib: 81920,
   deviceIds: ["20b2", "20b5"], dtypes: [fp16, bf16], labels: ["*-a100-*"], aliases: [a100-80gb]}
- {name: l40s, vendor: nvidia, product: NVIDIA L40S, arch: sm_89, vramMib: 46068,
   deviceIds: ["26b9"], dtypes: [fp16, bf16, fp8], labels: ["*-l40s-*"]}
- {name: h100, vendor: nvidia, product: NVIDIA H100, arch: sm_90, vramMib: 81559,
   deviceIds: ["2321", "2330", "2331"], dtypes: [fp16, bf16, fp8], labels: ["*-h100-*"]}
- {name: h200, vendor: nvidia, product: NVIDIA H200, arch: sm_90, vramMib: 143771,
   deviceIds: ["2335", "233b"], dtypes: [fp16, bf16, fp8], labels: ["*-h200-*"]}
- {name: b200, vendor: nvidia, product: NVIDIA B200, arch: sm_100, vramMib: 183359,
   deviceIds: ["2901"], dtypes: [fp16, bf16, fp8, mxfp4, nvfp4], labels: ["*-b200-*"]}
- {name: cpu, vendor: cpu, product: CPU, arch: cpu, dtypes: [fp16, bf16]}
