"""The learner and miner roles on Kafka."""
