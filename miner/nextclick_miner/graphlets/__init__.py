"""Enumeration and retrieval of graphlets."""
