"""Turns each GGUF architecture's settings and tensors into those of transformers. registry.py lists them."""
