---
galaxy_info:
  author: The gpufleet contributors
  description: Runs one vLLM replica as a systemd unit
  license: MIT
  min_ansible_version: "2.19"
  standalone: true
  namespace: gpufleet
allow_duplicates: true
