---
argument_specs:
  main:
    short_description: Run HAProxy as one address for vLLM servers, and drain those that leave the list
    options:
      gpufleet_frontend_name: {type: str, required: true, description: Names the unit on its host.}
      gpufleet_frontend_state: {type: str, default: present, choices: [present, absent], description: Whether it runs.}
      gpufleet_frontend_listen: {type: str, default: 0.0.0.0, description: The address to listen on.}
      gpufleet_frontend_port: {type: int, default: 80, description: The port to listen on.}
      gpufleet_frontend_servers: {type: list, elements: str, default: [], description: "Each server, as host:port."}
      gpufleet_frontend_drain_seconds: {type: int, default: 60, description: How long to wait for open requests.}
