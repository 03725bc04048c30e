"""Kafka transport: consumer groups assign work, transactions commit it, and compacted topics store state."""
