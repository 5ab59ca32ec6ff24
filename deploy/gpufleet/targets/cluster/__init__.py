"""Kubernetes, through its Python client."""
