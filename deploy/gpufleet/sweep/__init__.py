"""Sweeps. plan/sweep.py expands them; this package does what needs more than the documents."""
