"""EAGLE heads: their checkpoints and their network."""
