"""The Kafka runtime: workers that serve recommendations, and one learner that publishes model versions."""
