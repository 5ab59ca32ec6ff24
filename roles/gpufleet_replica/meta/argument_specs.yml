---
argument_specs:
  main:
    short_description: Run one vLLM replica as a systemd unit, and wait until it generates a token
    options:
      gpufleet_replica_name: {type: str, required: true, description: Names the unit on its host.}
      gpufleet_replica_state: {type: str, default: present, choices: [present, absent], description: Whether it runs.}
      gpufleet_replica_runtime: {type: str, default: podman, choices: [podman, docker, process], description: What runs it.}
      gpufleet_replica_image: {type: str, default: "", description: "The image, with its registry."}
      gpufleet_replica_command: {type: list, elements: str, default: [vllm, serve], description: What stands before the model.}
      gpufleet_replica_model: {type: str, default: "", description: A hub id or a folder on the host.}
      gpufleet_replica_served_model: {type: str, description: The name that clients ask for. The model by default.}
      gpufleet_replica_args: {type: list, elements: str, default: [], description: "Flags of vllm serve, one word an item."}
      gpufleet_replica_env: {type: dict, default: {}, description: Environment variables.}
      gpufleet_replica_secrets: {type: dict, default: {}, description: Variables that are kept in a 0600 file.}
      gpufleet_replica_gpus: {type: list, elements: str, default: [], description: The PCI addresses of its GPUs.}
      gpufleet_replica_container_args: {type: list, elements: str, default: [], description: Further arguments of the runtime.}
      gpufleet_replica_listen: {type: str, default: 0.0.0.0, description: The address to listen on.}
      gpufleet_replica_port: {type: int, default: 8000, description: The port to listen on.}
      gpufleet_replica_start_seconds: {type: int, default: 1800, description: How long its start may take.}
