"""Adapters for the places where replicas run."""
