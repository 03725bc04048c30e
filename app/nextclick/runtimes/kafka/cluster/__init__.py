"""State that all processes of a Kafka system share."""
