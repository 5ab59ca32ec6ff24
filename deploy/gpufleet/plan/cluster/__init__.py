"""Plans for Kubernetes pools."""
