"""Replay of click files as a stream."""
