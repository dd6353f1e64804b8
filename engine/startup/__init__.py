"""Builds an engine: loads the models and sizes the KV cache."""
