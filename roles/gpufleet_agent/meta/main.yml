---
galaxy_info:
  author: The gpufleet contributors
  description: Runs gpufleet's host code in a single task
  license: MIT
  min_ansible_version: "2.19"
  standalone: true
  namespace: gpufleet
allow_duplicates: true
