"""The runtime of `nextclick serve`: a worker process and a learner process on one state directory."""
