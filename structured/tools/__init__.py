"""Tool calls: their text, and the grammar that keeps their arguments to their schemas."""
