"""Scoring and vector search without torch."""
