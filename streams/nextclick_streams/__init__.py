"""Events, field mapping, the sessionizer, and its Kafka and Faust runners."""
