"""Compiles constraints in worker processes, and caches the results."""
