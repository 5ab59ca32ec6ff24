"""Turns documents into frozen, typed objects."""
