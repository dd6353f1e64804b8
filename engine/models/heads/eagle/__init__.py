"""EAGLE heads: their checkpoints, read and written, and their network."""
