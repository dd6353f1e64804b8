"""Tensor parallelism. The engine's process is rank 0 and makes every decision; the other ranks only run layers."""
