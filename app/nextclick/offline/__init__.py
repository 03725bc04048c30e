"""Batch processing of files: replay, evaluation, preparation and validation."""
