"""Pure functions from what is wanted and what was observed to a plan."""
