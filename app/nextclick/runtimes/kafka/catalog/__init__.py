"""Replication of the catalogue through Kafka topics."""
