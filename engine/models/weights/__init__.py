"""Finds checkpoints and reads their tensors. A weight format is one `WeightSource`."""
