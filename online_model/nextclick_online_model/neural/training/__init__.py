"""Gradient steps, sampling and losses."""
