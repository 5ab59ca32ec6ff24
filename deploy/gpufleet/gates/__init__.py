"""Proves a canary right and no slower. It knows engines by their endpoints alone, and no pool."""
