---
- name: Bring the replica to its state
  ansible.builtin.include_role:
    name: gpufleet_agent
  vars:
    gpufleet_agent_secrets:
      replica: "{{ gpufleet_replica_secrets }}"
    gpufleet_agent_request:
      version: 1
      site: {pool: _playbook}  # no Pool can have this name
      operations:
        - op: replicaFromPlaybook
          check: "{{ ansible_check_mode }}"
          name: "{{ gpufleet_replica_name }}"
          state: "{{ gpufleet_replica_state }}"
          runtime: "{{ gpufleet_replica_runtime }}"
          image: "{{ gpufleet_replica_image }}"
          command: "{{ gpufleet_replica_command }}"
          model: "{{ gpufleet_replica_model }}"
          servedModel: "{{ gpufleet_replica_served_model }}"
          args: "{{ gpufleet_replica_args }}"
          env: "{{ gpufleet_replica_env }}"
          gpus: "{{ gpufleet_replica_gpus }}"
          containerArgs: "{{ gpufleet_replica_container_args }}"
          listen: "{{ gpufleet_replica_listen }}"
          port: "{{ gpufleet_replica_port }}"
          startSeconds: "{{ gpufleet_replica_start_seconds }}"
