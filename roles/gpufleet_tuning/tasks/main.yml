---
- name: Bring the host to its settings
  ansible.builtin.import_tasks: tune.yml

- name: Reboot and check the result
  when:
    - gpufleet_tuning_reboot_required
    - gpufleet_tuning_reboot_ok | bool
    - not ansible_check_mode
  block:
    - name: Reboot, and wait until the settings are back
      ansible.builtin.reboot:
        reboot_timeout: "{{ gpufleet_tuning_reboot_timeout }}"
        test_command: sh -c 'jobs=$(systemctl list-jobs gpufleet-tuning.service) && ! echo $jobs | grep -q gpufleet'

    - name: Fail if the reboot did not help
      ansible.builtin.include_tasks: tune.yml

- name: Say what waits for a reboot
  when: gpufleet_tuning_reboot_required
  ansible.builtin.debug:
    msg: "A reboot is pending for {{ gpufleet_tuning_result.pendingReboot | map(attribute='setting') | join(', ') }}"
