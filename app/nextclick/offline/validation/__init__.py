"""Dry runs that check input files."""
