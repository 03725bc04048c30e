"""Runtimes for the serving worker. They handle I/O and threads, and contain no domain logic."""
