"""Evaluation of models on held-out sessions."""
