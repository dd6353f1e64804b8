"""Runs a model on transformers' own code, with our paged attention and linear kernels inside it."""
