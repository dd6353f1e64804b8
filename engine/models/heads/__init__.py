"""Heads: drafters that read the target's hidden states. Each folder has one kind, and the modules serve them all."""
