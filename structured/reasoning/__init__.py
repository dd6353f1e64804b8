"""Reasoning: the markers around a model's thinking, and the masks that start a constraint only after it."""
