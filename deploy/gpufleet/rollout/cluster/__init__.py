"""Carries out plans on a Kubernetes cluster."""
