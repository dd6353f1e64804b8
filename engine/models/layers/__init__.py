"""The parts that a model family builds its layers from."""
