"""The model interface and the count-based models."""
