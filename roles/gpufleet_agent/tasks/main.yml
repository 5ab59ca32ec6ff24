---
# One task on purpose: Ansible's cost grows with the number of tasks, not with the work in them.
- name: Send a request to the gpufleet agent
  gpufleet_agent:
    archive: "{{ gpufleet_agent_archive }}"
    request: "{{ gpufleet_agent_request }}"
    secrets: "{{ gpufleet_agent_secrets }}"
    root: "{{ gpufleet_root | default('/') }}"
    check: "{{ gpufleet_agent_check }}"
    login: "{{ gpufleet_agent_login }}"
  register: gpufleet_agent_result
