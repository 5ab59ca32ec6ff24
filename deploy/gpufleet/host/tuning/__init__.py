"""Reads and changes a host's settings."""
