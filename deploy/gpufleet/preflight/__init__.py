"""Finds the mistakes of a launch before its weights load. It reads no model and asks no host."""
