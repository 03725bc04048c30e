"""Graphlet counts of one attribute: hot counts in memory, and all counts in the store."""
