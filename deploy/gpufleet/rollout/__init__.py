"""Carries out plans. Nothing else orders steps."""
