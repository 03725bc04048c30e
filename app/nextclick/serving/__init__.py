"""Serving: `Worker` produces every recommendation."""
