"""Carries out plans on SSH and local pools."""
