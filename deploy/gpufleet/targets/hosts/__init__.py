"""SSH hosts and this machine, through Ansible."""
