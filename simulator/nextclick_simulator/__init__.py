"""Dataset presets, a synthetic shop, metrics and evaluation protocols."""
