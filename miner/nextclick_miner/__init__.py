"""Frequent attribute graphlets: counts, store, retrieval and drift."""
