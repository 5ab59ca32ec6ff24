---
gpufleet_replica_state: present
gpufleet_replica_runtime: podman
gpufleet_replica_image: ""
gpufleet_replica_command: [vllm, serve]
gpufleet_replica_model: ""
gpufleet_replica_served_model: "{{ gpufleet_replica_model }}"
gpufleet_replica_args: []
gpufleet_replica_env: {}
gpufleet_replica_secrets: {}
gpufleet_replica_gpus: []
gpufleet_replica_container_args: []
gpufleet_replica_listen: 0.0.0.0
gpufleet_replica_port: 8000
gpufleet_replica_start_seconds: 1800
