---
gpufleet_frontend_state: present
gpufleet_frontend_listen: 0.0.0.0
gpufleet_frontend_port: 80
gpufleet_frontend_servers: []
gpufleet_frontend_drain_seconds: 60
