"""Programs that the Kafka benchmarks run as subprocesses, some in separate virtual environments."""
