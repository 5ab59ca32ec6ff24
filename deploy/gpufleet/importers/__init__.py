"""Turns the recipes that people already have into documents. Nothing here runs its input."""
