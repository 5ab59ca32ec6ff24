---
- name: Check, write, read back and persist
  ansible.builtin.include_role:
    name: gpufleet_agent
  vars:
    gpufleet_agent_request:
      version: 1
      site:
        pool: gpufleet_tuning  # no Pool can have this name
      operations:
        - op: tuneFromPlaybook
          check: "{{ ansible_check_mode }}"
          host:
            numa_balancing: "{{ gpufleet_tuning_numa_balancing }}"
            transparent_huge_pages: "{{ gpufleet_tuning_transparent_huge_pages }}"
            cpu_governor: "{{ gpufleet_tuning_cpu_governor }}"
            kernel_args: "{{ gpufleet_tuning_kernel_args }}"
            reset_method: "{{ gpufleet_tuning_reset_method }}"
          everyGpu:
            power_cap_watts: "{{ gpufleet_tuning_power_cap_watts }}"
            performance_level: "{{ gpufleet_tuning_performance_level }}"
            determinism_clock_mhz: "{{ gpufleet_tuning_determinism_clock_mhz }}"
            compute_partition: "{{ gpufleet_tuning_compute_partition }}"
            memory_partition: "{{ gpufleet_tuning_memory_partition }}"
          gpus: "{{ gpufleet_tuning_gpus }}"

- name: Set the outputs
  vars:
    __gpufleet_tuning_result: "{{ (gpufleet_agent_result.reply | b64decode | from_json).results[0] }}"
  ansible.builtin.set_fact:
    gpufleet_tuning_result: "{{ __gpufleet_tuning_result }}"
    gpufleet_tuning_reboot_required: "{{ __gpufleet_tuning_result.pendingReboot | length > 0 }}"
