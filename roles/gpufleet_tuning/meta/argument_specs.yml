---
argument_specs:
  main:
    short_description: Tune a GPU host
    description: Checks, sets, reads back and persists settings. One that is removed goes back to the value first found.
    options:
      gpufleet_tuning_numa_balancing:
        description: Whether the kernel moves pages between NUMA nodes by itself.
        type: bool
      gpufleet_tuning_transparent_huge_pages:
        description: The kernel's use of transparent huge pages.
        type: str
        choices: [always, madvise, never, null]
      gpufleet_tuning_cpu_governor:
        description: The frequency governor of every CPU, such as performance.
        type: str
      gpufleet_tuning_kernel_args:
        description: Arguments to add to the kernel command line. They take a reboot.
        type: list
        elements: str
        default: []
      gpufleet_tuning_reset_method:
        description: How amdgpu resets a hung GPU. mode1 is reset_method=2.
        type: str
        choices: [auto, mode1, mode2, baco, null]
      gpufleet_tuning_power_cap_watts:
        description: The power cap, on AMD and NVIDIA GPUs.
        type: int
      gpufleet_tuning_performance_level:
        description: The clock policy. MI300 and later take only auto and manual.
        type: str
        choices: [auto, low, high, manual, null]
      gpufleet_tuning_determinism_clock_mhz:
        description: The highest shader clock in determinism mode, in place of a performance level.
        type: int
      gpufleet_tuning_compute_partition:
        description: spx, dpx, tpx, qpx or cpx. The GPU must be idle.
        type: str
      gpufleet_tuning_memory_partition:
        description: nps1, nps2 or nps4. All GPUs must be idle, since amdgpu is reloaded.
        type: str
      gpufleet_tuning_gpus:
        description: Values for single GPUs, which replace those above. Null leaves that GPU alone.
        type: list
        elements: dict
        default: []
        options:
          pci:
            description: The GPU's address, such as 0000:05:00.0.
            type: str
            required: true
          power_cap_watts:
            description: The power cap, on AMD and NVIDIA GPUs.
            type: int
          performance_level:
            description: The clock policy. MI300 and later take only auto and manual.
            type: str
            choices: [auto, low, high, manual, null]
          determinism_clock_mhz:
            description: The highest shader clock in determinism mode, in place of a performance level.
            type: int
          compute_partition:
            description: spx, dpx, tpx, qpx or cpx. The GPU must be idle.
            type: str
          memory_partition:
            description: nps1, nps2 or nps4. All GPUs must be idle, since amdgpu is reloaded.
            type: str
      gpufleet_tuning_reboot_ok:
        description: Whether the role may reboot the host. If not, it sets gpufleet_tuning_reboot_required.
        type: bool
        default: false
      gpufleet_tuning_reboot_timeout:
        description: How many seconds to wait for the host to come back.
        type: int
        default: 1800
