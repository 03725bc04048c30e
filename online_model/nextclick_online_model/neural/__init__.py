"""The FAPAT and CSPM networks, with shared training and inference code."""
