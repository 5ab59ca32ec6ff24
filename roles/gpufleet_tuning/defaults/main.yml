---
# meta/argument_specs.yml describes these. A setting that is null is left alone, or goes back to
# the value first found if this role set it before.
gpufleet_tuning_numa_balancing: null
gpufleet_tuning_transparent_huge_pages: null
gpufleet_tuning_cpu_governor: null
gpufleet_tuning_kernel_args: []
gpufleet_tuning_reset_method: null
gpufleet_tuning_power_cap_watts: null
gpufleet_tuning_performance_level: null
gpufleet_tuning_determinism_clock_mhz: null
gpufleet_tuning_compute_partition: null
gpufleet_tuning_memory_partition: null
gpufleet_tuning_gpus: []
gpufleet_tuning_reboot_ok: false
gpufleet_tuning_reboot_timeout: 1800
