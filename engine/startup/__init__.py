"""Builds an engine. build.py is the entry point: it loads the models, sizes the KV cache and wires up the parts."""
