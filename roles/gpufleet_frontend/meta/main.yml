---
galaxy_info:
  author: The gpufleet contributors
  description: Runs HAProxy in front of vLLM servers
  license: MIT
  min_ansible_version: "2.19"
  standalone: true
  namespace: gpufleet
allow_duplicates: true
