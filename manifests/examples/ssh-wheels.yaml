# No container runtime: each host builds a virtual environment from the makers' own wheels.
apiVersion: gpufleet/v1
kind: ModelProfile
metadata: {name: qwen-wheels}
spec:
  model: Qwen/Qwen3-8B
  engine:
    install:
      pip: [vllm==0.20.0]  # the build on PyPI is for NVIDIA
  args:
    max-model-len: 16384
  overrides:
    - when: {vendor: amd}
      engine:
        install:
          pip: [vllm==0.20.0+rocm721]
          extraIndex: https://wheels.vllm.ai/rocm/0.20.0/rocm721
          python: python3.12  # the ROCm wheels are built for this version
---
apiVersion: gpufleet/v1
kind: Pool
metadata: {name: rack-2}
spec:
  ssh: {inventory: hosts.ini, group: gpu, runtime: process}
---
apiVersion: gpufleet/v1
kind: ModelDeployment
metadata: {name: qwen-on-hosts}
spec:
  profile: qwen-wheels
  pool: rack-2
  replicas: fill
  port: 8100
