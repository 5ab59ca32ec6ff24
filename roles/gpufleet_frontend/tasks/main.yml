---
- name: Bring the frontend to its state
  ansible.builtin.include_role:
    name: gpufleet_agent
  vars:
    gpufleet_agent_request:
      version: 1
      site: {pool: _playbook}  # no Pool can have this name
      operations:
        - op: frontendFromPlaybook
          check: "{{ ansible_check_mode }}"
          name: "{{ gpufleet_frontend_name }}"
          state: "{{ gpufleet_frontend_state }}"
          listen: "{{ gpufleet_frontend_listen }}"
          port: "{{ gpufleet_frontend_port }}"
          servers: "{{ gpufleet_frontend_servers }}"
          drainSeconds: "{{ gpufleet_frontend_drain_seconds }}"
