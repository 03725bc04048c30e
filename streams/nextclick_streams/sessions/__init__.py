"""Sessionization and visitor state."""
