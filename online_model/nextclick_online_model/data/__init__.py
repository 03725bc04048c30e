"""Sessions, item metadata and counts, as arrays."""
