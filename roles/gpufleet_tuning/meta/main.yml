---
galaxy_info:
  author: The gpufleet contributors
  description: Tunes a host and its AMD or NVIDIA GPUs
  license: MIT
  min_ansible_version: "2.19"
  standalone: true
  namespace: gpufleet
