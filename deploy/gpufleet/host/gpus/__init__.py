"""Finds a host's GPUs."""
