"""Commands as people paste them, alone or within prose."""
