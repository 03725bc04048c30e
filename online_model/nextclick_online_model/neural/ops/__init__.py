"""Tensor operations for numpy, the CPU and GPUs."""
