---
# One task on purpose: Ansible's cost grows with the number of tasks, not with the work in them.
# Users' text goes in base64, because Ansible replaces certain words in a module after pasting its arguments.
- name: Send a request to the gpufleet agent
  gpufleet_agent:
    archive: "{{ gpufleet_agent_archive }}"
    request: "{{ (gpufleet_agent_request if gpufleet_agent_request is string else gpufleet_agent_request | to_json) | b64encode }}"
    secrets: "{{ (gpufleet_agent_secrets if gpufleet_agent_secrets is string else gpufleet_agent_secrets | to_json) | b64encode }}"
    root: "{{ gpufleet_root | default('/') }}"
    check: "{{ gpufleet_agent_check }}"
    login: "{{ gpufleet_agent_login }}"
  register: gpufleet_agent_result
