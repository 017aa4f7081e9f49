"""Hand-written block kernels."""
