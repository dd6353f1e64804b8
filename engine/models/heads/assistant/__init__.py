"""Gemma 4's assistant: a head that attends to the target's own KV cache."""
