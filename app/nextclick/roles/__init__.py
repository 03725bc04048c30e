"""The two roles that every runtime runs: the worker and the learner."""
