"""The default model: multiple candidate sources and a learned ranker."""
