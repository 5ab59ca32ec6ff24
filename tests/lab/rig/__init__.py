"""Real systemd hosts, a real cluster and a real kernel, in a sealed box. See docs/lab.md."""
