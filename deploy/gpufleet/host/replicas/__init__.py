"""Runs replicas on a host."""
