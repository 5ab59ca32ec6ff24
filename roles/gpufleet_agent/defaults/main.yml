---
# This role is the plumbing under gpufleet and its other roles. Its variables are not a public interface.

# The host code, in base64. `gpufleet export roles` writes this file.
gpufleet_agent_archive: "{{ lookup('ansible.builtin.file', 'agent.pyz.b64') }}"
# The operations to carry out, as a map or as JSON text.
gpufleet_agent_request: {}
# Secret values, by deployment and name, likewise.
gpufleet_agent_secrets: {}
# Whether an error in the reply fails the task.
gpufleet_agent_check: true
# Returned as it is, for gpufleet to learn how Ansible reached the host.
gpufleet_agent_login: {}
