"""Tells whether an engine really serves."""
