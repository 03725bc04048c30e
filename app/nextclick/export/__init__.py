"""Writes a list for every visitor or item to a file."""
